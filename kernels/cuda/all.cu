// Every kernel, as one module.

#include "arrange.cu"
#include "attention.cu"
#include "conv.cu"
#include "elementwise.cu"
#include "group_norm.cu"
#include "latents.cu"
#include "noise.cu"
#include "norm.cu"
#include "step.cu"
