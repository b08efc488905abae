// Stands in for the driver, NVRTC, cuBLASLt or NCCL, as far as choosing them takes. It runs no kernel.
// VERSION is in the form that the library gives it, and 1000 * major + 10 * minor for NVRTC.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef VERSION
#define VERSION 13000
#endif
// What cuInit returns.
#ifndef STATUS
#define STATUS 0
#endif
// The compute capability that the GPUs have, or the only one that NVRTC knows.
#ifndef SM
#define SM 90
#endif

#define NOTHING(name) int name(void) { return 0; }

// The GPUs have the numbers 0 to 3.
static const char *visible(void) { return getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3"; }

int cuInit(void) { return STATUS; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuGetErrorString(int status, const char **text) { *text = "the driver's words"; return 0; }
int cuDeviceGetCount(int *count) { *count = (strlen(visible()) + 1) / 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = visible()[2 * ordinal] - '0'; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, device, 16); return 0; }
// Attributes 75 and 76 are the major and the minor capability.
int cuDeviceGetAttribute(int *value, int which) { *value = which == 76 ? SM % 10 : SM / 10; return 0; }
NOTHING(cuDeviceGetName) NOTHING(cuDeviceTotalMem_v2) NOTHING(cuDevicePrimaryCtxRetain) NOTHING(cuCtxSetCurrent)

int nvrtcVersion(int *major, int *minor) { *major = VERSION / 1000, *minor = VERSION % 1000 / 10; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { *count = 1; return 0; }
int nvrtcGetSupportedArchs(int *known) { *known = SM; return 0; }
NOTHING(nvrtcGetErrorString) NOTHING(nvrtcCreateProgram) NOTHING(nvrtcDestroyProgram) NOTHING(nvrtcCompileProgram)
NOTHING(nvrtcGetProgramLogSize) NOTHING(nvrtcGetProgramLog) NOTHING(nvrtcGetCUBINSize) NOTHING(nvrtcGetCUBIN)

size_t cublasLtGetVersion(void) { return VERSION; }
NOTHING(cublasLtCreate) NOTHING(cublasLtGetStatusString) NOTHING(cublasLtMatmul) NOTHING(cublasLtMatmulAlgoGetHeuristic)
NOTHING(cublasLtMatmulDescCreate) NOTHING(cublasLtMatmulDescDestroy) NOTHING(cublasLtMatmulDescSetAttribute)
NOTHING(cublasLtMatrixLayoutCreate) NOTHING(cublasLtMatrixLayoutDestroy) NOTHING(cublasLtMatrixLayoutSetAttribute)
NOTHING(cublasLtMatmulPreferenceCreate) NOTHING(cublasLtMatmulPreferenceDestroy)
NOTHING(cublasLtMatmulPreferenceSetAttribute)

int ncclGetVersion(int *version) { *version = VERSION; return 0; }
// The first call in which NCCL reads its variables.
int ncclGetUniqueId(void) {
    const char *direct = getenv("NCCL_P2P_DIRECT_DISABLE"), *registers = getenv("NCCL_GRAPH_REGISTER");
    fprintf(stderr, "P2P_DIRECT_DISABLE=%s GRAPH_REGISTER=%s\n", direct ?: "", registers ?: "");
    return 0;
}
NOTHING(ncclGetErrorString) NOTHING(ncclGetLastError) NOTHING(ncclCommInitRankConfig) NOTHING(ncclCommGetAsyncError)
NOTHING(ncclCommAbort) NOTHING(ncclGroupStart) NOTHING(ncclGroupEnd) NOTHING(ncclAllReduce) NOTHING(ncclAllGather)
NOTHING(ncclReduceScatter) NOTHING(ncclReduce) NOTHING(ncclBroadcast) NOTHING(ncclSend) NOTHING(ncclRecv)
