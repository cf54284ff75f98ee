/* Stands in for NVIDIA's management library. It takes its machine from files in FOLDER:
   - `state` is read at each start. Its first line is the error that starting gives, or 0.
     Each further line is a card: per cent busy, GiB in use, CUDA programs.
   - `xids` has a line for each Xid: the card, and the number. A listener gets those that are added while it listens.
   - `CARD.SYMPTOM` is there for as long as that card has that symptom. */
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15, MOST = 16 };
enum { UNCORRECTED = 1, VOLATILE = 0, XID_EVENT = 8, POWER_CAP = 0x04, THERMAL_SLOWDOWN = 0x40 };
static struct { unsigned use, gib, programs, is_heard; } cards[MOST];
static unsigned count;

int nvmlInitWithFlags(unsigned flags) {
    int error = 0;
    FILE *state = fopen(FOLDER "/state", "r");
    fscanf(state, "%d", &error);
    for (count = 0; count < MOST; count++)
        if (fscanf(state, "%u %u %u", &cards[count].use, &cards[count].gib, &cards[count].programs) != 3) break;
    fclose(state);
    return error;
}

int nvmlShutdown(void) { return SUCCESS; }

/* A card's handle is its index plus one. */
static int has(uintptr_t card, const char *symptom) {
    char path[4096];
    snprintf(path, sizeof path, FOLDER "/%u.%s", (unsigned)card - 1, symptom);
    return access(path, F_OK) == 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *card) { *card = index + 1; return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *found) { *found = count; return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.65.06"); return SUCCESS; }
int nvmlDeviceGetName(uintptr_t card, char *text, unsigned size) { snprintf(text, size, "Card"); return SUCCESS; }
int nvmlDeviceGetCudaComputeCapability(uintptr_t card, int *major, int *minor) { *major = 8; *minor = 9; return SUCCESS; }

int nvmlDeviceGetUUID(uintptr_t card, char *text, unsigned size) {
    snprintf(text, size, "GPU-%xabcdef0-1111-2222-3333-444444444444", (unsigned)card - 1);
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(uintptr_t card, unsigned rates[2]) {
    rates[0] = cards[card - 1].use;
    rates[1] = 0;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(uintptr_t card, uint64_t total_free_used[3]) {
    if (has(card, "lost")) return GPU_IS_LOST;
    total_free_used[0] = 80ULL << 30;
    total_free_used[2] = (uint64_t)cards[card - 1].gib << 30;
    total_free_used[1] = total_free_used[0] - total_free_used[2];
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t card, unsigned *found, void *programs) {
    *found = cards[card - 1].programs;
    return *found && !programs ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(uintptr_t card, int type, int counter, uint64_t *errors) {
    int is_old = type != UNCORRECTED || counter != VOLATILE;
    *errors = has(card, "ecc") + (is_old && has(card, "old-ecc"));
    return SUCCESS;
}

int nvmlDeviceGetRemappedRows(uintptr_t card, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *corrected = *uncorrected = has(card, "old-ecc");
    *pending = has(card, "remap-pending");
    *failed = has(card, "remap-failed");
    return SUCCESS;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(uintptr_t card, uint64_t *reasons) {
    *reasons = has(card, "hot") * THERMAL_SLOWDOWN | has(card, "power-cap") * POWER_CAP;
    return SUCCESS;
}

int nvmlDeviceGetMaxPcieLinkWidth(uintptr_t card, unsigned *lanes) { *lanes = 16; return SUCCESS; }
int nvmlDeviceGetCurrPcieLinkWidth(uintptr_t card, unsigned *lanes) { *lanes = has(card, "narrow") ? 4 : 16; return SUCCESS; }

int nvmlEventSetCreate(FILE **set) {
    *set = fopen(FOLDER "/xids", "r");
    return fseek(*set, 0, SEEK_END);
}

int nvmlDeviceRegisterEvents(uintptr_t card, uint64_t types, FILE *set) {
    cards[card - 1].is_heard = types & XID_EVENT;
    return SUCCESS;
}

int nvmlEventSetWait_v2(FILE *set, uint64_t card_type_data[3], unsigned milliseconds) {
    unsigned index, xid;
    clearerr(set);
    while (fscanf(set, "%u %u", &index, &xid) == 2) {
        if (!cards[index].is_heard) continue;
        card_type_data[0] = index + 1;
        card_type_data[1] = XID_EVENT;
        card_type_data[2] = xid;
        return SUCCESS;
    }
    usleep(1000 * milliseconds);
    return TIMEOUT;
}
