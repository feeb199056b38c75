/* Two unlike cards, in CUDA's order. NVML lists them the other way round. */
#define CARDS 2
#define CARD_BYTES (1ull << 30)

static const struct {
  const char *name, *uuid;
  unsigned char uuid_byte;
  int major, minor;
} cards[CARDS] = {
    {"Stand-in Fast", "GPU-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", 0xaa, 8, 6},
    {"Stand-in Slow", "GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb", 0xbb, 7, 5},
};
