// SPDX-License-Identifier: Apache-2.0 OR MIT OR GPL-2.0-only
// Redirects what one end of a TCP connection sends into a queue of the other end, whenever that keeps the stream exact.
//
// The kernel gives that queue no limit, and reads it before TCP's. So a write may always take TCP instead, which brings
// back-pressure, but may be redirected only when all that went by TCP has been read.

#include "kernel.h"

// A program's first reads reveal whether it needs TCP, so nothing is redirected until this many writes have been read.
// src/net/sockmap.rs relies on that.
#define TRIAL_WRITES 64
// Any queue may hold SHORT_QUEUE bytes. Up to LONG_QUEUES queues of each user may hold LONG_QUEUE bytes.
#define SHORT_QUEUE (64 << 10)
#define LONG_QUEUE (16 << 20)
#define LONG_QUEUES 16
// The kernel keeps a kilobyte for each write, and charges it to nobody.
#define SMALL_WRITE 4096
#define MAX_SMALL_WRITES 64
#define MAX_WAITERS 8

// One end, and the stream out of it. After `set_peer`, only its writes change this, under the socket's lock.
struct end {
  u64 peer_cookie;
  // The peer's `struct sock`. Once the peer has closed this dangles, which is harmless, since `redirect` then fails.
  char *peer;
  u64 user;
  u32 trial_writes;
  // The small writes since the peer's queue was last seen empty.
  u32 small_writes;
};

// The readers that were last allowed a long queue.
struct user {
  struct reader { u64 cookie; char *sk; } readers[LONG_QUEUES];
};

// The loader sets the maps' sizes. The first two go by socket cookie, which no two sockets share.
struct {
  int (*type)[MAP_SOCKHASH], (*max_entries)[1];
  u64 *key;
  u32 *value;
} sockets SECTION(".maps");

struct {
  int (*type)[MAP_HASH], (*max_entries)[1], (*map_flags)[NO_PREALLOC];
  u64 *key;
  struct end *value;
} ends SECTION(".maps");

struct {
  int (*type)[MAP_HASH], (*max_entries)[1], (*map_flags)[NO_PREALLOC];
  u64 *key;
  struct user *value;
} users SECTION(".maps");

// Stores an end's peer, which `route` may not look up itself. It is attached to nothing: the root helper runs it on a
// made-up packet that holds the arguments. Returns 0 on success.
SECTION("classifier") int set_peer(struct __sk_buff *packet) {
  struct { u64 cookie, peer_cookie, user; } pair;
  if (load_bytes(packet, 0, &pair, sizeof pair)) return 1;
  struct end *end = map_lookup(&ends, &pair.cookie);
  void *peer = end ? map_lookup(&sockets, &pair.peer_cookie) : 0;
  if (!peer) return 1;
  *end = (struct end){.peer_cookie = pair.peer_cookie, .peer = peer, .user = pair.user};
  release(peer);
  return 0;
}

// A read stops where the queue ends and TCP's data begins. Under EPOLLET, programs take a short read for an empty
// socket, and would wait for an edge that has already been.
INLINE int is_edge_triggered(char *sk) {
  char *head = (char *)READ(sk, sock, sk_socket) + OFFSET(socket, wq.wait.head), *link = head;
  for (int seen = 0; seen < MAX_WAITERS; seen++) {
    link = (char *)READ(link, list_head, next);
    if (link == head) return 0;
    char *waiter = link - OFFSET(wait_queue_entry, entry);
    // Only epoll leaves this field empty.
    if (READ(waiter, wait_queue_entry, private)) continue;
    void *item = READ(waiter - OFFSET(eppoll_entry, wait), eppoll_entry, base);
    if (READ(item, epitem, event.events) & EPOLLET) return 1;
  }
  return 1;
}

// SO_BROADCAST means nothing to TCP. The daemon sets it at a call that only TCP gets right.
INLINE int reader_needs_tcp(char *sk) {
  return READ(sk, sock, __sk_common.skc_flags) & FLAG(SOCK_BROADCAST) || READ(sk, sock, sk_rcvlowat) > 1 ||
         READ(sk, tcp_sock, urg_seq) || is_edge_triggered(sk);
}

INLINE s64 queued_in(char *sk) { return READ(sk, sock, sk_backlog.rmem_alloc.counter); }

// Whether the peer has one of its user's long queues. It may take over that of a reader that has closed or caught up.
INLINE int may_queue_long(struct end *end) {
  struct user *user = map_lookup(&users, &end->user);
  if (!user) return 0;
  for (int at = 0; at < LONG_QUEUES; at++)
    if (user->readers[at].cookie == end->peer_cookie) return 1;
  for (int at = 0; at < LONG_QUEUES; at++) {
    struct reader *other = &user->readers[at];
    int is_open = READ(other->sk, sock, __sk_common.skc_cookie.counter) == other->cookie;
    if (is_open && queued_in(other->sk) > SHORT_QUEUE) continue;
    *other = (struct reader){end->peer_cookie, end->peer};
    return 1;
  }
  return 0;
}

INLINE int fits_in_queue(struct end *end, u32 size) {
  s64 total = queued_in(end->peer) + size;
  if (total == size) end->small_writes = 0;
  // The queue counts against the receive buffer, and TCP drops what it has promised room for if that overflows.
  s64 room = (s64)READ(end->peer, sock, sk_rcvbuf) - READ(end->peer, tcp_sock, rcv_wnd);
  if (total > room || total > LONG_QUEUE || end->small_writes >= MAX_SMALL_WRITES) return 0;
  return total <= SHORT_QUEUE || may_queue_long(end);
}

SECTION("sk_msg") int route(struct sk_msg_md *message) {
  void *socket = message->sk;
  struct tcp_sock *tcp = socket ? as_tcp(socket) : 0;
  if (!tcp) return SK_PASS;
  struct sock *sk = (void *)tcp;
  u64 cookie = sk->__sk_common.skc_cookie.counter;
  struct end *end = map_lookup(&ends, &cookie);
  if (!end || !end->peer || READ(end->peer, tcp_sock, copied_seq) != tcp->write_seq) return SK_PASS;
  if (end->trial_writes < TRIAL_WRITES) {
    end->trial_writes++;
    return SK_PASS;
  }

  // After a shutdown or a reset the write must go to TCP, which returns the right error.
  u32 state = sk->__sk_common.skc_state, size = message->size;
  if (state != TCP_ESTABLISHED && state != TCP_CLOSE_WAIT) return SK_PASS;
  if (reader_needs_tcp(end->peer) || !fits_in_queue(end, size)) return SK_PASS;
  // If this fails, the write takes TCP.
  if (redirect(message, &sockets, &end->peer_cookie, TO_INGRESS) == SK_PASS) end->small_writes += size < SMALL_WRITE;
  return SK_PASS;
}

// The kernel opens its structures only to programs under a licence that is compatible with its own.
char licence[] SECTION("license") = "Dual MIT/GPL";
