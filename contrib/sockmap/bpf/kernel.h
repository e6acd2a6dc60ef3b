// SPDX-License-Identifier: Apache-2.0 OR MIT OR GPL-2.0-only
// The little of the kernel that join.c uses, so that the build needs no headers.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long s64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

enum { MAP_HASH = 1, MAP_SOCKHASH = 18, NO_PREALLOC = 1 };
enum { SK_PASS = 1, TO_INGRESS = 1 };
enum { TCP_ESTABLISHED = 1, TCP_CLOSE_WAIT = 8 };
enum sock_flags { SOCK_BROADCAST };
#define EPOLLET (1u << 31)

struct sk_msg_md {
  u64 data, data_end;
  u32 addresses[13];
  u32 size;
  void *sk;
};

struct __sk_buff;

// The loader looks these fields up by name in the running kernel.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
typedef struct { int counter; } atomic_t;
typedef struct { s64 counter; } atomic64_t;
struct list_head { struct list_head *next; };
struct wait_queue_head { struct list_head head; };
struct wait_queue_entry { void *private; struct list_head entry; };
struct epoll_event { u32 events; };
struct epitem { struct epoll_event event; };
struct eppoll_entry { struct epitem *base; struct wait_queue_entry wait; };
struct socket_wq { struct wait_queue_head wait; };
struct socket { struct socket_wq wq; };
struct sock_common { unsigned char skc_state; unsigned long skc_flags; atomic64_t skc_cookie; };
struct sock {
  struct sock_common __sk_common;
  struct { atomic_t rmem_alloc; } sk_backlog;
  int sk_rcvbuf, sk_rcvlowat;
  struct socket *sk_socket;
};
struct tcp_sock { u32 copied_seq, write_seq, rcv_wnd, urg_seq; };
#pragma clang attribute pop

#define OFFSET(type, field) __builtin_preserve_field_info(((struct type *)0)->field, 0)
#define FLAG(name) (1ul << __builtin_preserve_enum_value(*(enum sock_flags *)name, 1))

static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const load_bytes)(struct __sk_buff *packet, u32 offset, void *into, u32 size) = (void *)26;
static long (*const redirect)(struct sk_msg_md *message, void *map, void *key, u64 flags) = (void *)71;
static long (*const release)(void *sk) = (void *)86;
static long (*const read_kernel)(void *into, u32 size, const void *from) = (void *)113;
static struct tcp_sock *(*const as_tcp)(void *sk) = (void *)137;

// A field of the structure at an address that the verifier knows nothing about. Zero if it cannot be read.
#define READ(address, type, field) ({ \
  __typeof__(((struct type *)0)->field) value = 0; \
  read_kernel(&value, sizeof value, (char *)(address) + OFFSET(type, field)); \
  value; \
})
