// floor COMMAND... CLIENTS: runs a load under a minimal seccomp supervisor, to show the least that a switch can cost.
//
// Each `connect` gets a new socket with the two options that `load` sets. Nothing is decided, read back, sealed or
// counted, so what this costs is the kernel's. It is for measuring on the host's network, and for nothing else.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

// Older headers lack these.
#define SET_FLAGS SECCOMP_IOW(4, __u64)
#define SYNC_WAKE_UP 1UL

static int listener;
static pthread_barrier_t trapping;

static void *answer_calls(void *) {
  pthread_barrier_wait(&trapping);
  ioctl(listener, SET_FLAGS, SYNC_WAKE_UP);
  for (;;) {
    struct seccomp_notif call = {0};
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call)) continue;
    struct sockaddr_in to;
    struct iovec here = {&to, sizeof to}, there = {(void *)call.data.args[1], sizeof to};
    if (process_vm_readv(call.pid, &here, 1, &there, 1, 0) < 0) perror("floor"), _exit(1);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    connect(fd, (void *)&to, sizeof to);
    fcntl(fd, F_SETFL, 0);
    struct seccomp_notif_addfd swap = {call.id, SECCOMP_ADDFD_FLAG_SETFD, fd, call.data.args[0], 0};
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &swap) < 0) perror("floor"), _exit(1);
    close(fd);
    // The kernel then waits for the connection.
    struct seccomp_notif_resp response = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
  }
}

// They start before the filter, which would trap their own `connect`. Several are pinned to the cores in turn.
static void start_receivers(int count) {
  cpu_set_t allowed, one;
  sched_getaffinity(0, sizeof allowed, &allowed);
  pthread_barrier_init(&trapping, NULL, count + 1);
  for (int started = 0, core = 0; started < count; core = (core + 1) % CPU_SETSIZE) {
    pthread_t thread;
    if (!CPU_ISSET(core, &allowed)) continue;
    if (pthread_create(&thread, NULL, answer_calls, NULL)) fputs("floor: no thread\n", stderr), exit(1);
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    if (count > 1) pthread_setaffinity_np(thread, sizeof one, &one);
    started++;
  }
}

int main(int argc, char **argv) {
  struct sock_filter steps[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_connect, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
  int status, clients = atoi(argv[argc - 1]);
  if (argc < 3 || clients < 1) return fputs("floor: give a command that ends with its number of clients\n", stderr), 2;
  start_receivers(clients);
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
  if (listener < 0) return perror("floor"), 1;
  pthread_barrier_wait(&trapping);
  if (!fork()) execv(argv[1], argv + 1), perror(argv[1]), _exit(1);
  return wait(&status) < 0 || status;
}
