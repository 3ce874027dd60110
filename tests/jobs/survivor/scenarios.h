#pragma once

#include "kvstore/kvstore.h"
#include "script.h"

// Each runs until the cue "stop", unless it says otherwise, and throws at the first wrong result.

namespace survivor {

// dist_sync, with several optimizers, tables and a schedule. Every step must give the bits of a
// local store, which nothing disturbs. Other cues: "barrier" and "save PATH".
//   steps=N       stops there
//   updater=NAME  for one of the keys
//   load=PATH     at the start
//   save=PATH     at the end, and with save_every=N that often
void Train(const Script& script, const kvstore::Registry& registry);
// An updater that does not claim to be deterministic, so that its state is sent to the other copy.
kvstore::Updater MakeTrace();

// dist_async: every worker adds 1, at least steps=N times. With staleness=N, dist_ssp.
void Count(const Script& script, const kvstore::Registry& registry);
// Follows Count as a reader of job_file=PATH, until the job ends.
void Read(const Script& script, const kvstore::Registry& registry);

// 20 steps with an Allreduce in each. Worker 1 kills itself in the second Allreduce of each life.
// call=allgather or call=reduce_scatter makes that call instead.
void Reduce(const Script& script, const kvstore::Registry& registry);
// Each step is an Allgather and a ReduceScatter.
void Scatter(const Script& script, const kvstore::Registry& registry);

// dist_sync with workers that come and go. Says how many contribute to the rounds.
void Elastic(const Script& script, const kvstore::Registry& registry);
kvstore::Updater MakeTally();

// Pushes 5 GiB, and at the cue checks it and saves it to save=PATH. Or checks that of load=PATH.
void Huge(const Script& script, const kvstore::Registry& registry);

// Alone: says how each of several calls beyond the limits is refused, and makes one just within.
void Overreach(const Script& script, const kvstore::Registry& registry);

// dist_async: pushes 64 MiB steps=N times, as fast as it may, to servers that take their time.
void Flood(const Script& script, const kvstore::Registry& registry);
kvstore::Updater MakeSlow();

// Steps on key=NAME, of two blocks, in store=TYPE, at a pace that cues set. Checks nothing itself.
//   steps=N            stops there
//   barriers=1         begins each step with one
//   naps=1             ends each step with an update that takes as long as the cue "nap MS" says
//   "pause RANK MS"    that worker's steps take so long, the present one too
void Pace(const Script& script, const kvstore::Registry& registry);
kvstore::Updater MakeNap();

}  // namespace survivor
