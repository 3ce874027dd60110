#pragma once

#include <string>

namespace kvstore {

// Converts the scheduler's JSON report to Prometheus's text format. It has no state. StatusPage
// calls it on the page's thread, for each request for the metrics.
std::string MetricsOf(const std::string& report);

}  // namespace kvstore
