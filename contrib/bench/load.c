// The small-message loads that iperf3 does not give. Static, so that it runs in any image.
//
//   load serve PORT                      echo on TCP and UDP
//   load ready IP PORT                   wait until that server answers
//   load rr    IP PORT SECONDS           one-byte round trips a second, on one connection
//   load crr   IP PORT SECONDS CLIENTS   connections a second: connect, one round trip, close
//   load churn IP PORT COUNT CLIENTS     the same, for COUNT connections
//   load udp   IP PORT SECONDS WINDOW SIZE  datagrams of SIZE bytes echoed a second, with WINDOW of them in flight
//   load hold  IP PORT COUNT             seconds to open COUNT connections; at the end of input, how many still work
//   load files SECONDS                   open, fcntl and close a second: work that no network should slow
//
// With PROXY_IP in the environment, TCP goes through a tunnel of the HTTP proxy on port 8888 there.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SET(fd, level, name, ...) must(setsockopt(fd, level, name, &(__VA_ARGS__), sizeof(__VA_ARGS__)), #name)

// A client that stalls for this many seconds fails, and does not report a small figure.
enum { STALL_TIMEOUT = 20 };

static struct sockaddr_in server;
static const char *proxy_ip;

static int must(int result, const char *what) {
  if (result < 0) {
    perror(what);
    exit(1);
  }
  return result;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static void set_server(const char *ip, const char *port) {
  server = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(atoi(port)), .sin_addr.s_addr = inet_addr(ip)};
}

static void watch(int poller, int fd) {
  must(epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN, .data.fd = fd}), "epoll_ctl");
}

static int bound(int type) {
  int fd = must(socket(AF_INET, type | SOCK_NONBLOCK, 0), "socket");
  SET(fd, SOL_SOCKET, SO_REUSEADDR, (int){1});
  must(bind(fd, (void *)&server, sizeof server), "bind");
  return fd;
}

static void serve(void) {
  int poller = must(epoll_create1(0), "epoll_create1"), udp = bound(SOCK_DGRAM), listener = bound(SOCK_STREAM);
  SET(listener, IPPROTO_TCP, TCP_NODELAY, (int){1});
  must(listen(listener, 4096), "listen");
  watch(poller, listener);
  watch(poller, udp);
  for (;;) {
    struct epoll_event ready[64];
    for (int n = epoll_wait(poller, ready, 64, -1); n-- > 0;) {
      int fd = ready[n].data.fd;
      static char buffer[65536];
      struct sockaddr_in peer;
      socklen_t size = sizeof peer;
      if (fd == listener) {
        int client = accept4(listener, (void *)&peer, &size, SOCK_NONBLOCK);
        // Killing the daemon in the middle of a hand-over can cause this.
        if (client == 0) fputs("accept returned 0\n", stderr);
        if (client > 0) watch(poller, client);
      } else if (fd == udp) {
        ssize_t got = recvfrom(udp, buffer, sizeof buffer, 0, (void *)&peer, &size);
        if (got >= 0) sendto(udp, buffer, got, 0, (void *)&peer, size);
      } else {
        ssize_t got = read(fd, buffer, sizeof buffer);
        if (got <= 0 || send(fd, buffer, got, MSG_NOSIGNAL) != got) close(fd);
      }
    }
  }
}

static int tcp_socket(void) {
  int fd = must(socket(AF_INET, SOCK_STREAM, 0), "socket");
  SET(fd, IPPROTO_TCP, TCP_NODELAY, (int){1});
  // Close with a reset, so that TIME_WAIT does not use up the ports.
  SET(fd, SOL_SOCKET, SO_LINGER, (struct linger){1, 0});
  return fd;
}

static int connect_to_server(int fd) {
  if (!proxy_ip) return connect(fd, (void *)&server, sizeof server);
  struct sockaddr_in proxy = {.sin_family = AF_INET, .sin_port = htons(8888), .sin_addr.s_addr = inet_addr(proxy_ip)};
  if (connect(fd, (void *)&proxy, sizeof proxy)) return -1;
  dprintf(fd, "CONNECT %s:%d HTTP/1.0\r\n\r\n", inet_ntoa(server.sin_addr), ntohs(server.sin_port));
  char reply[512] = "";
  for (ssize_t size = 0, got; !strstr(reply, "\r\n\r\n"); size += got) {
    if ((got = read(fd, reply + size, sizeof reply - 1 - size)) <= 0) return -1;
  }
  errno = EPROTO;
  return strstr(reply, " 200 ") ? 0 : -1;
}

static int echo(int fd) {
  char byte = 'x';
  errno = EPROTO;
  return send(fd, &byte, 1, MSG_NOSIGNAL) == 1 && read(fd, &byte, 1) == 1 && byte == 'x' ? 0 : -1;
}

static int open_connection(void) {
  int fd = tcp_socket();
  must(connect_to_server(fd), "connect");
  must(echo(fd), "echo");
  return fd;
}

static void ready(void) {
  alarm(STALL_TIMEOUT);
  for (bool answered = false; !answered;) {
    int fd = tcp_socket();
    answered = connect_to_server(fd) == 0 && echo(fd) == 0;
    close(fd);
    if (!answered) usleep(20000);
  }
}

// A step does its work once on `fd`, and says whether that counts.
typedef bool Step(int fd);

static bool round_trip(int fd) { return must(echo(fd), "echo") == 0; }

static bool connection(int) { return close(open_connection()) == 0; }

static bool file_work(int) {
  int fd = must(open("/dev/null", O_RDONLY), "open");
  fcntl(fd, F_SETFD, FD_CLOEXEC);
  return close(fd) == 0;
}

static int window, datagram_size;

static bool datagram(int fd) {
  static char buffer[65536];
  static int in_flight;
  for (; in_flight < window; in_flight++) must(send(fd, buffer, datagram_size, 0), "send");
  bool answered = recv(fd, buffer, sizeof buffer, 0) == datagram_size;
  // Silence means that the rest was lost.
  in_flight = answered ? in_flight - 1 : 0;
  return answered;
}

static int udp_socket(void) {
  int fd = must(socket(AF_INET, SOCK_DGRAM, 0), "socket");
  SET(fd, SOL_SOCKET, SO_RCVTIMEO, (struct timeval){.tv_usec = 50000});
  must(connect_to_server(fd), "connect");
  return fd;
}

// Prints the steps a second that `clients` processes make, until `seconds` have passed or `count` are made.
static void rate(Step *step, int fd, double seconds, long count, int clients) {
  long *total = mmap(NULL, sizeof *total, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  double start = now();
  for (int client = 0; client < clients; client++) {
    if (must(fork(), "fork")) continue;
    long done = 0;
    for (double renewed = 0, time; (time = now()) - start < seconds && done < count / clients; done += step(fd)) {
      if (time - renewed > 1) alarm(STALL_TIMEOUT), renewed = time;
    }
    __atomic_add_fetch(total, done, __ATOMIC_RELAXED);
    _exit(0);
  }
  for (int status; wait(&status) > 0;) {
    if (WIFSIGNALED(status)) fputs("stalled\n", stderr);
    if (status) exit(1);
  }
  printf("%.0f\n", *total / (now() - start));
}

static void hold(int count) {
  int *fds = calloc(count, sizeof *fds), working = 0;
  double start = now();
  for (int n = 0; n < count; n++) alarm(STALL_TIMEOUT), fds[n] = open_connection();
  alarm(0);
  printf("%f\n", now() - start);
  fflush(stdout);
  while (getchar() != EOF) continue;
  for (int n = 0; n < count; n++) alarm(STALL_TIMEOUT), working += echo(fds[n]) == 0;
  printf("%d\n", working);
}

int main(int argc, char **argv) {
  struct rlimit files;
  must(getrlimit(RLIMIT_NOFILE, &files), "getrlimit");
  files.rlim_cur = files.rlim_max;
  must(setrlimit(RLIMIT_NOFILE, &files), "setrlimit");
  proxy_ip = getenv("PROXY_IP");
  if (argc >= 4) set_server(argv[2], argv[3]);

#define IS(verb, arguments) (argc == (arguments) + 2 && !strcmp(argv[1], verb))
  if (IS("serve", 1)) set_server("0.0.0.0", argv[2]), serve();
  else if (IS("ready", 2)) ready();
  else if (IS("rr", 3)) rate(round_trip, open_connection(), atof(argv[4]), LONG_MAX, 1);
  else if (IS("crr", 4)) rate(connection, -1, atof(argv[4]), LONG_MAX, atoi(argv[5]));
  else if (IS("churn", 4)) rate(connection, -1, INT_MAX, atol(argv[4]), atoi(argv[5]));
  else if (IS("udp", 5))
    window = atoi(argv[5]), datagram_size = atoi(argv[6]), rate(datagram, udp_socket(), atof(argv[4]), LONG_MAX, 1);
  else if (IS("hold", 3)) hold(atoi(argv[4]));
  else if (IS("files", 1)) rate(file_work, -1, atof(argv[2]), LONG_MAX, 1);
  else return fputs("load: wrong arguments; the top of load.c lists them\n", stderr), 2;
}
