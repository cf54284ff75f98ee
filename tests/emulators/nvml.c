/* Stands in for NVIDIA's management library. It reads its machine anew at each start, from the file STATE.
   Its first line is the error that starting gives, or 0. Each further line is a card: per cent busy, GiB in use, CUDA programs. */
#include <stdint.h>
#include <stdio.h>

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, MOST = 16 };
static struct { unsigned use, gib, programs; } cards[MOST];
static unsigned count;

int nvmlInitWithFlags(unsigned flags) {
    int error = 0;
    FILE *state = fopen(STATE, "r");
    fscanf(state, "%d", &error);
    for (count = 0; count < MOST; count++)
        if (fscanf(state, "%u %u %u", &cards[count].use, &cards[count].gib, &cards[count].programs) != 3) break;
    fclose(state);
    return error;
}

int nvmlShutdown(void) { return SUCCESS; }

/* A card's handle is its index plus one. */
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
    total_free_used[0] = 80ULL << 30;
    total_free_used[2] = (uint64_t)cards[card - 1].gib << 30;
    total_free_used[1] = total_free_used[0] - total_free_used[2];
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t card, unsigned *found, void *programs) {
    *found = cards[card - 1].programs;
    return *found && !programs ? INSUFFICIENT_SIZE : SUCCESS;
}
