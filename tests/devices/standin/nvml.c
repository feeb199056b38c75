/* A stand-in for libnvidia-ml.so.1. The slow card has no power or energy readings. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "cards.h"

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, VERSION_MISMATCH = 18 };
typedef intptr_t Handle; /* The card's place in `cards`, plus one. */
#define FAST 1
#define SLICE 3

int nvmlInitWithFlags(unsigned flags) { return getenv("STANDIN_NO_NVML") ? VERSION_MISMATCH : OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return strncpy(out, "0.0 (stand-in)", size), OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = CARDS, OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *card) {
  return index < CARDS ? (*card = CARDS - index, OK) : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *card) {
  for (int i = 0; i < CARDS; i++)
    if (!strcmp(uuid, device_name(i))) return *card = is_slice(i) ? SLICE : i + 1, OK;
  return NOT_FOUND;
}

int nvmlDeviceGetIndex(Handle card, unsigned *index) { return card == SLICE ? INVALID_ARGUMENT : (*index = CARDS - card, OK); }
int nvmlDeviceIsMigDeviceHandle(Handle card, unsigned *is) { return *is = card == SLICE, OK; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle slice, Handle *card) { return *card = 2, OK; }
int nvmlDeviceGetUUID(Handle card, char *out, unsigned size) { return strncpy(out, is_slice(card - 1) ? MIG_CARD : cards[card - 1].uuid, size), OK; }
int nvmlDeviceGetName(Handle card, char *out, unsigned size) { return strncpy(out, cards[card - 1].name, size), OK; }

#define RESERVED (100 << 20)

int nvmlDeviceGetMemoryInfo(Handle card, unsigned long long total_free_used[3]) {
  total_free_used[0] = CARD_BYTES;
  total_free_used[2] = RESERVED + (card << 20);
  total_free_used[1] = CARD_BYTES - total_free_used[2];
  return OK;
}

typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;

int nvmlDeviceGetMemoryInfo_v2(Handle card, Memory *memory) {
  if (memory->version != (sizeof *memory | 2 << 24)) return VERSION_MISMATCH;
  *memory = (Memory){memory->version, CARD_BYTES, RESERVED, CARD_BYTES - RESERVED - (card << 20), card << 20};
  return OK;
}

int nvmlDeviceGetUtilizationRates(Handle card, unsigned gpu_memory[2]) {
  if (card == SLICE) return NOT_SUPPORTED;
  return gpu_memory[0] = 25 * card, gpu_memory[1] = 0, OK;
}

int nvmlDeviceGetPowerUsage(Handle card, unsigned *milliwatts) {
  return card == FAST ? (*milliwatts = 70500, OK) : NOT_SUPPORTED;
}

int nvmlDeviceGetPowerManagementLimit(Handle card, unsigned *milliwatts) {
  return card == FAST ? (*milliwatts = 300000, OK) : NOT_SUPPORTED;
}

int nvmlDeviceGetTotalEnergyConsumption(Handle card, unsigned long long *millijoules) {
  static unsigned long long used = 9000000;
  return card == FAST ? (*millijoules = used += 2000, OK) : NOT_SUPPORTED;
}
