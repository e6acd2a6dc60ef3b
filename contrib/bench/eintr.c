/* eintr ADDRESS PORT [SECONDS [restart]]
 *
 * Measures how often calls that never block fail with EINTR under a 1 kHz signal. Each call is repeated for SECONDS
 * (default 2). ADDRESS is an IPv4 host across the network, and PORT should be closed there. With `restart` the
 * handler has SA_RESTART.
 *
 *     cc -O2 -static -o eintr eintr.c
 *     podman run --rm --network fast -v ./eintr:/eintr IMAGE /eintr 192.0.2.7 9
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static struct sockaddr_in peer = {.sin_family = AF_INET};
static volatile sig_atomic_t signals;

static void count_signal(int number) { (void)number, signals++; }

static int error_of(int result) { return result < 0 ? errno : 0; }

static int try_getsockname(int sock) {
    struct sockaddr_in name;
    return error_of(getsockname(sock, (struct sockaddr *)&name, &(socklen_t){sizeof name}));
}

static int try_bind(int sock) {
    struct sockaddr_in any = {.sin_family = AF_INET};
    return error_of(bind(sock, (struct sockaddr *)&any, sizeof any));
}

static int try_epoll_create(int sock) {
    (void)sock;
    int epoll = epoll_create1(0);
    return epoll < 0 ? errno : close(epoll);
}

/* Waits for the answer, so that the other host sees one connection at a time. */
static int try_connect(int sock) {
    int error = error_of(connect(sock, (struct sockaddr *)&peer, sizeof peer));
    while (error == EINPROGRESS && poll(&(struct pollfd){sock, POLLOUT, 0}, 1, 1) < 0) {}
    return error == EINPROGRESS || error == ECONNREFUSED ? 0 : error;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void measure(const char *name, int (*attempt)(int), double seconds) {
    long calls = 0, interrupted = 0;
    signals = 0;
    for (double end = now() + seconds; now() < end; calls++) {
        int sock = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), error = attempt(sock);
        close(sock);
        if (error && error != EINTR) {
            fprintf(stderr, "eintr: %s: %s\n", name, strerror(error));
            exit(1);
        }
        interrupted += error == EINTR;
    }
    printf("%-14s %9ld %8d %8ld %7.3f%%\n", name, calls, signals, interrupted, 100.0 * interrupted / calls);
}

int main(int argc, char **argv) {
    double seconds = argc > 3 ? atof(argv[3]) : 2;
    int port = argc > 2 ? atoi(argv[2]) : 0;
    if (port < 1 || port > 65535 || !(seconds > 0) || !inet_pton(AF_INET, argv[1], &peer.sin_addr) ||
        (argc > 4 && strcmp(argv[4], "restart"))) {
        fputs("usage: eintr IPV4-ADDRESS PORT [SECONDS [restart]]\n", stderr);
        return 2;
    }
    peer.sin_port = htons(port);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal, .sa_flags = argc > 4 ? SA_RESTART : 0}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    printf("%-14s %9s %8s %8s %8s\n", "call", "calls", "signals", "EINTR", "rate");
    measure("getsockname", try_getsockname, seconds);
    measure("bind", try_bind, seconds);
    measure("epoll_create1", try_epoll_create, seconds);
    measure("connect", try_connect, seconds);
}
