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

/* With $STANDIN_MIG, CUDA's second device is a slice of a card that has another UUID. */
#define MIG_CARD "GPU-cccccccc-cccc-cccc-cccc-cccccccccccc"
static inline int is_slice(int card) { return card == 1 && getenv("STANDIN_MIG"); }
static inline const char *device_name(int card) {
  return is_slice(card) ? "MIG-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb" : cards[card].uuid;
}
