// Include this first where a loop computes long chains, such as exp, on several vectors. Left alone, GCC for
// x86 emits one whole chain after another, and a core cannot look far enough ahead to overlap them.
#pragma once

#if defined(__x86_64__) && !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif
