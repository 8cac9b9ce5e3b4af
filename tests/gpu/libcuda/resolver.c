/* cuda-bindings finds every function through this one, which asks library.py. */

void *(*resolve)(const char *name, int version);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags,
                        int *found) {
  *function = resolve(name, version);
  if (found) *found = *function ? 0 : 1;
  return 0;
}

int cuDriverGetVersion(int *version) {
  *version = 13000;
  return 0;
}
