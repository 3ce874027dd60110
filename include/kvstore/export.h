#pragma once

// Marks what libkvstore exports; every other symbol is hidden.
#define KVSTORE_API __attribute__((visibility("default")))
