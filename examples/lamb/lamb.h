#pragma once

#include "kvstore/updater.h"

// LAMB (You et al., "Large Batch Optimization for Deep Learning"): Adam, with each tensor's step
// scaled to that tensor's norm. Takes "lr", "betas", "eps" and "weight_decay".
kvstore::Updater MakeLamb();
