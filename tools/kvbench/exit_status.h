#pragma once

#include <exception>
#include <iostream>

namespace kvbench {

// Runs `body` and returns 0. If it throws, this prints the error under `program` and returns 1.
template <typename Body>
int ExitStatusOf(const char* program, const Body& body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << program << ": " << error.what() << '\n';
    return 1;
  }
}

}  // namespace kvbench
