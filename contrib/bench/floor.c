// floor COMMAND...: runs COMMAND under a minimal seccomp supervisor, to show the least that a switch can cost.
//
// Each `connect` gets a new socket with the two options that `load` sets. Nothing is decided, read back, pinned or
// counted, so what this costs is the kernel's. It is for measuring on the host's network, and for nothing else.
#define _GNU_SOURCE
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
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

static void *answer_calls(void *) {
  ioctl(listener, SET_FLAGS, SYNC_WAKE_UP);
  for (;;) {
    struct seccomp_notif call = {0};
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call)) continue;
    struct sockaddr_in to;
    struct iovec here = {&to, sizeof to}, there = {(void *)call.data.args[1], sizeof to};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    struct seccomp_notif_addfd swap = {call.id, SECCOMP_ADDFD_FLAG_SETFD, fd, call.data.args[0], 0};
    if (process_vm_readv(call.pid, &here, 1, &there, 1, 0) < 0 || ioctl(listener, SECCOMP_IOCTL_NOTIF_ADDFD, &swap) < 0)
      perror("floor"), _exit(1);
    close(fd);
    // The kernel then connects the new socket.
    struct seccomp_notif_resp response = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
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
  pthread_t thread;
  int status;
  if (argc < 2) return fputs("floor: give a command\n", stderr), 2;
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
  if (listener < 0 || pthread_create(&thread, NULL, answer_calls, NULL)) return perror("floor"), 1;
  if (!fork()) execv(argv[1], argv + 1), perror(argv[1]), _exit(1);
  return wait(&status) < 0 || status;
}
