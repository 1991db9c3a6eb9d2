// The driver's virtual memory, as a part of runtime.c. torch makes its expandable segments from it.
// A handle is just the size of its memory. None can be shared, as in a container that denies pidfd_getfd.

#define DRIVER_INVALID_VALUE 1
#define DRIVER_OUT_OF_MEMORY 2
#define DRIVER_NOT_SUPPORTED 801

static int reserve_addresses(void **start, size_t size) {
  *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *start == MAP_FAILED ? DRIVER_OUT_OF_MEMORY : 0;
}

static int create_memory(size_t *handle, size_t size) {
  if (size > free_bytes()) return DRIVER_OUT_OF_MEMORY;
  __sync_fetch_and_add(&bytes_of_handles[current_device], size);
  *handle = size;
  return 0;
}

static int release_memory(size_t handle) {
  __sync_fetch_and_sub(&bytes_of_handles[current_device], handle);
  return 0;
}

static int map_memory(void *start, size_t size) {
  add_region(start, size, current_device, 0);
  make_accessible(start, size);
  return 0;
}

static int unmap_memory(char *start, size_t size) {
  for (char *next = start; next < start + size;) {
    Region *region = region_at(next);
    if (!region) return DRIVER_INVALID_VALUE;
    next += region->size;
    cudaFree(region->start);
  }
  return 0;
}

static int answer_zero(int *value) { return *value = 0; }

static int succeed(void) { return 0; }

static int refuse(void) { return DRIVER_NOT_SUPPORTED; }

static int describe_error(int error, const char **text) {
  *text = "an error of the emulated GPU's driver";
  return 0;
}

static const struct {
  const char *name;
  void *function;
} DRIVER_FUNCTIONS[] = {
    {"cuMemAddressReserve", reserve_addresses},
    {"cuMemAddressFree", munmap},
    {"cuMemCreate", create_memory},
    {"cuMemRelease", release_memory},
    {"cuMemMap", map_memory},
    {"cuMemUnmap", unmap_memory},
    {"cuMemSetAccess", succeed},
    {"cuDeviceGet", answer_zero},
    {"cuDeviceGetAttribute", answer_zero},
    {"cuGetErrorString", describe_error},
};

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
  *function = refuse;
  for (size_t i = 0; i < sizeof DRIVER_FUNCTIONS / sizeof *DRIVER_FUNCTIONS; i++) {
    if (!strcmp(name, DRIVER_FUNCTIONS[i].name)) *function = DRIVER_FUNCTIONS[i].function;
  }
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
