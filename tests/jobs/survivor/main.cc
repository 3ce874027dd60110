// The worker of the tests that disturb a running job: `survivor SCENARIO [NAME=VALUE...]`.
// With plugin=PATH it loads that, and it can be a server too.

#include <exception>
#include <iostream>
#include <map>
#include <stdexcept>

#include "scenarios.h"

int main(int argc, char** argv) {
  using Scenario = void (*)(const survivor::Script&, const kvstore::Registry&);
  try {
    const std::map<std::string, Scenario> scenarios = {
        {"train", survivor::Train},     {"count", survivor::Count},
        {"read", survivor::Read},       {"elastic", survivor::Elastic},
        {"huge", survivor::Huge},       {"reduce", survivor::Reduce},
        {"scatter", survivor::Scatter}, {"overreach", survivor::Overreach},
        {"flood", survivor::Flood},     {"pace", survivor::Pace}};
    if (argc < 2) throw std::invalid_argument("name a scenario");
    const survivor::Script script(std::span(argv, argc).subspan(2));
    kvstore::Registry registry;
    registry.AddUpdater("trace", survivor::MakeTrace()).AddUpdater("tally", survivor::MakeTally());
    registry.AddUpdater("slow", survivor::MakeSlow()).AddUpdater("nap", survivor::MakeNap());
    if (const std::string plugin = script.Text("plugin"); !plugin.empty())
      registry.LoadPlugin(plugin);
    if (kvstore::RunServiceRole(registry)) return 0;
    scenarios.at(argv[1])(script, registry);
    survivor::Say("done");
    return 0;
  } catch (const std::exception& error) {
    std::cerr << std::string("error: ") + error.what() + "\n";
    return 1;
  }
}
