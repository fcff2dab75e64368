/* Finds the GPU module: where SBP_GPU_MODULE says, beside the program, or on the library path. */
#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "comm/transport.h"

#define MODULE_FILE "libsbp_gpu.so"

static void find_beside_program(char *path, size_t size)
{
    ssize_t length = readlink("/proc/self/exe", path, size - sizeof MODULE_FILE);
    path[length > 0 ? length : 0] = '\0';
    char *slash = strrchr(path, '/');
    if (slash)
        memcpy(slash + 1, MODULE_FILE, sizeof MODULE_FILE);
    if (!slash || access(path, F_OK) != 0)
        memcpy(path, MODULE_FILE, sizeof MODULE_FILE);
}

static const char *named_module(void)
{
    const char *path = getenv("SBP_GPU_MODULE");
    return path && *path ? path : NULL;
}

bool sbp_gpu_is_likely(void)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return named_module() ||
           ((!visible || *visible) && dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL));
}

/* It is never unloaded, since CUDA leaves threads behind. */
sbp_status sbp_gpu_module_load(const sbp_gpu_module **out, sbp_error *err)
{
    char beside[PATH_MAX];
    find_beside_program(beside, sizeof beside);
    const char *path = named_module() ? named_module() : beside;
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return SBP_BAD_INPUT(err,
                             "the GPU module does not load: %s; put " MODULE_FILE
                             " beside the program or set SBP_GPU_MODULE to it (it is built where "
                             "CUDA and NCCL are found)",
                             dlerror());
    *out = dlsym(library, SBP_GPU_MODULE_SYMBOL);
    if (!*out || (*out)->version != SBP_GPU_MODULE_VERSION)
        return SBP_BAD_INPUT(
            err, "%s is not the GPU module of this version of sbp; build both together", path);
    return SBP_OK;
}
