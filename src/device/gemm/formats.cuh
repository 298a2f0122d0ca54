// The traits of packed weights. Each says how a unit of 64 x 64 is packed, and how it becomes the
// tensor cores' fragments:
//
//     kEncoding                    what it is packed from
//     Element, kBytes, kDepth      the fragments' type, a unit's size, and the k in it
//     kGain                        what the finished sums must be multiplied by
//     Unit(unit, thread)           reads a thread's share from shared memory
//     decode(step, fragment)
//     pack(unit, thread, k, pair)  see pack.cuh
//     kScaledSteps, scales(step)   optional: see running_scales.cuh
//     kJoinedBlocks                optional: so many K blocks hold each other's scales, and must
//                                  share a stage. The constructor then takes the block's index too
#pragma once

#include "device/gemm/dense.cuh"
#include "device/gemm/fp8.cuh"
#include "device/gemm/int4.cuh"
#include "device/gemm/mxfp4.cuh"
#include "device/gemm/nvfp4.cuh"
#include "device/gemm/nvfp4_as_fp8.cuh"
