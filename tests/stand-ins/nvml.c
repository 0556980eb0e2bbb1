/*
 * A stand-in for libnvidia-ml.so.1, with NVML's ABI for the calls that the agent makes. Only tests use it.
 * Files under /var/lib/lab-gpus steer it, and are read at every call. docs/lab.md lists them.
 */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ROOT "/var/lib/lab-gpus"
#define MOST_GPUS 16

enum result {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    GPU_IS_LOST = 15,
    LIB_RM_VERSION_MISMATCH = 18,
    ARGUMENT_VERSION_MISMATCH = 25,
};
enum { ERROR_TYPE_UNCORRECTED = 1, VALUE_TYPE_UNSIGNED_INT = 1, FIELD_REMAP_PENDING = 144, FIELD_REMAP_FAILURE = 145 };

struct pci_info {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};
struct memory_v2 {
    unsigned version;
    unsigned long long total, reserved, free, used;
};
struct field_value {
    unsigned id, scope;
    long long timestamp, latency;
    int type, result;
    union { unsigned as_unsigned; double as_double; } value;
};

/* What the handles point to. */
struct gpu {
    unsigned index, minor, domain, bus;
    char address[16], uuid[48];
};

static struct gpu gpus[MOST_GPUS];
static unsigned gpu_count, clients;

/* -1 if the file is missing, and 0 if it holds no number. */
static long long number_in(const char *format, ...) {
    char path[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path, sizeof path, format, arguments);
    va_end(arguments);
    FILE *file = fopen(path, "r");
    if (!file) return -1;
    long long number;
    if (fscanf(file, "%lld", &number) != 1) number = 0;
    fclose(file);
    return number;
}

static int is_set(const char *name) { return number_in(ROOT "/%s", name) >= 0; }

static long long setting(const struct gpu *gpu, const char *name) {
    return number_in(ROOT "/pci/%s/%s", gpu->address, name);
}

static int is_bound_to_nvidia(const struct gpu *gpu) {
    char path[256], target[256] = "";
    snprintf(path, sizeof path, ROOT "/pci/%s/driver", gpu->address);
    return readlink(path, target, sizeof target - 1) > 0 && strstr(target, "/nvidia");
}

static int check(const struct gpu *gpu) {
    if (!clients) return UNINITIALIZED;
    if (gpu < gpus || gpu >= gpus + gpu_count) return INVALID_ARGUMENT;
    return setting(gpu, "lost") >= 0 || !is_bound_to_nvidia(gpu) ? GPU_IS_LOST : SUCCESS;
}

#define CHECK(gpu) do { int result = check(gpu); if (result) return result; } while (0)

static int copy(char *to, unsigned room, const char *text) {
    if (strlen(text) >= room) return INSUFFICIENT_SIZE;
    strcpy(to, text);
    return SUCCESS;
}

/* As with the real driver, a GPU that is off the bus or bound elsewhere is not counted, and later ones move up. */
int nvmlInit_v2(void) {
    while (is_set("hang")) usleep(50000);
    if (is_set("not-loaded")) return DRIVER_NOT_LOADED;
    if (is_set("mismatch")) return LIB_RM_VERSION_MISMATCH;
    if (clients++) return SUCCESS;
    gpu_count = 0;
    FILE *cards = is_set("no-gpus") ? NULL : fopen(ROOT "/cards", "r");
    if (!cards) return SUCCESS;
    struct gpu gpu;
    while (gpu_count < MOST_GPUS && fscanf(cards, "%15s %u %47s", gpu.address, &gpu.minor, gpu.uuid) == 3) {
        gpu.index = gpu_count;
        if (sscanf(gpu.address, "%x:%x", &gpu.domain, &gpu.bus) == 2 && is_bound_to_nvidia(&gpu)) gpus[gpu_count++] = gpu;
    }
    fclose(cards);
    return SUCCESS;
}

int nvmlShutdown(void) {
    if (!clients) return UNINITIALIZED;
    clients--;
    return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *version, unsigned room) { return copy(version, room, "570.86.15"); }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count;
    return clients ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **gpu) {
    if (index >= gpu_count) return INVALID_ARGUMENT;
    CHECK(&gpus[index]);
    *gpu = &gpus[index];
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, struct gpu **gpu) {
    for (unsigned index = 0; index < gpu_count; index++)
        if (!strcmp(gpus[index].uuid, uuid)) return nvmlDeviceGetHandleByIndex_v2(index, gpu);
    return NOT_FOUND;
}

int nvmlDeviceGetIndex(struct gpu *gpu, unsigned *index) {
    CHECK(gpu);
    *index = gpu->index;
    return SUCCESS;
}

int nvmlDeviceGetMinorNumber(struct gpu *gpu, unsigned *minor) {
    CHECK(gpu);
    *minor = gpu->minor;
    return SUCCESS;
}

int nvmlDeviceGetUUID(struct gpu *gpu, char *uuid, unsigned room) {
    CHECK(gpu);
    return copy(uuid, room, gpu->uuid);
}

int nvmlDeviceGetName(struct gpu *gpu, char *name, unsigned room) {
    CHECK(gpu);
    return copy(name, room, "Stand-in 80GB");
}

int nvmlDeviceGetPciInfo_v3(struct gpu *gpu, struct pci_info *info) {
    CHECK(gpu);
    *info = (struct pci_info){ .domain = gpu->domain, .bus = gpu->bus, .device_id = 0x233010de };
    snprintf(info->legacy_bus_id, sizeof info->legacy_bus_id, "%04X:%02X:00.0", gpu->domain & 0xffff, gpu->bus & 0xff);
    snprintf(info->bus_id, sizeof info->bus_id, "%08X:%02X:00.0", gpu->domain, gpu->bus);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(struct gpu *gpu, struct memory_v2 *memory) {
    CHECK(gpu);
    if (memory->version != (sizeof *memory | 2u << 24)) return ARGUMENT_VERSION_MISMATCH;
    memory->total = 80ull << 30;
    memory->reserved = 520ull << 20;
    memory->free = memory->total - memory->reserved;
    memory->used = 0;
    return SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(struct gpu *gpu, int error_type, int counter_type, unsigned long long *count) {
    (void)counter_type;
    CHECK(gpu);
    if (setting(gpu, "no-ecc") >= 0) return NOT_SUPPORTED;
    long long errors = error_type == ERROR_TYPE_UNCORRECTED ? setting(gpu, "ecc-errors") : 0;
    *count = errors > 0 ? errors : 0;
    return SUCCESS;
}

int nvmlDeviceGetFieldValues(struct gpu *gpu, int count, struct field_value *fields) {
    CHECK(gpu);
    for (struct field_value *field = fields; field < fields + count; field++) {
        const char *name = field->id == FIELD_REMAP_PENDING ? "remap-pending"
                         : field->id == FIELD_REMAP_FAILURE ? "remap-failed" : NULL;
        field->type = VALUE_TYPE_UNSIGNED_INT;
        field->result = name && setting(gpu, "no-ecc") < 0 ? SUCCESS : NOT_SUPPORTED;
        field->value.as_unsigned = name && setting(gpu, name) >= 0;
    }
    return SUCCESS;
}
