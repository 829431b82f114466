// The stages of a block that stays: copiers fill them in turn, and workers empty them.
#pragma once
#include "contract_stage.cuh"
#include "hopper.cuh"

static_assert(HELPED && TENSOR);

// A note is what the workers are told with a stage.
template <class Note> struct Ring {
  Note notes[STAGES];
  Barrier full[STAGES], empty[STAGES];

  // Takes the arrivals that fill a stage, and those that empty it.
  DEVICE void open(int filling, int emptying) {
    if (threadIdx.x < STAGES) full[threadIdx.x].reset(filling), empty[threadIdx.x].reset(emptying);
    __syncthreads();
  }
};
