/* Linked into sanitized programs. Open MPI unloads its plug-ins before the leak report, which could
 * then tell their leaks from ours only by unwinding every allocation's whole stack, and that is
 * slow. It is weak, since a program may get it from two of its parts. */
#include <dlfcn.h>

__attribute__((weak, visibility("default"))) int dlclose(void *handle)
{
    (void)handle;
    return 0;
}
