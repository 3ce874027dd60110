#pragma once

#include <optional>
#include <string>
#include <utility>

#include "base/status.h"
#include "van/catalog.h"
#include "worker/engine.h"

namespace kvstore {

// What a worker and a reader have in common: a scheduler client, and an engine for the servers.
// DistBackend and Reader each own one, and call it on the user's threads.
struct Client {
  Client(Config job_config, Host& machine)
      : config(std::move(job_config)), host(machine), scheduler_client(config, host) {}

  // Blocks until the job has started and every server is attached.
  absl::Status Connect(const Registry& registry, const std::string& store_type) {
    absl::StatusOr<std::unique_ptr<Van>> network =
        VanCatalog::MakeNetworkVan(registry, config.van, config.secret);
    KV_RETURN_IF_ERROR(network.status());
    NetworkVans lanes(config, *std::move(network));
    proto::Hello hello;
    hello.set_most_lanes(lanes.size());
    hello.set_store_type(store_type);
    absl::StatusOr<SchedulerClient::Admission> admitted = scheduler_client.Join(std::move(hello));
    KV_RETURN_IF_ERROR(admitted.status());
    node.emplace(config, host, scheduler_client, *std::move(admitted));
    KV_RETURN_IF_ERROR(node->OpenTimeline());
    auto vans = std::move(lanes).Take(*node->admission.map);
    KV_RETURN_IF_ERROR(vans.status());
    engine.emplace(*node, *std::move(vans));
    return engine->Connect();
  }

  // Starts one transfer, and waits for it.
  absl::StatusOr<ReplySummary> Run(Call call) {
    call.summary = std::make_shared<ReplySummary>();
    const auto done = engine->Start({&call, 1});
    KV_RETURN_IF_ERROR(done.status());
    KV_RETURN_IF_ERROR((*done)->Wait());
    return *call.summary;
  }

  const Config config;
  Host& host;
  SchedulerClient scheduler_client;
  std::optional<NodeContext> node;
  std::optional<Engine> engine;
};

}  // namespace kvstore
