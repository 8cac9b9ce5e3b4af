/* cuda-bindings finds every function through this one, which asks library.py. */

#include <string.h>

void *(*resolve)(const char *name, int version);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags,
                        int *found) {
  int is_this = strcmp(name, "cuGetProcAddress") == 0;
  *function = is_this ? (void *)cuGetProcAddress_v2 : resolve(name, version);
  if (found) *found = *function ? 0 : 1;
  return 0;
}

int cuDriverGetVersion(int *version) {
  *version = 12000;
  return 0;
}
