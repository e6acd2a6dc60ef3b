/* A 32-bit x86 process that makes the system calls it is sent. It has no C library, so any compiler can build it.
 * It first writes the address of its scratch memory. Then it answers each frame with the same frame, which has the
 * result in place of the number, and the scratch memory as the call left it. */
enum { EXIT = 1, READ = 3, WRITE = 4 };

static struct {
    int number, args[6];
    char scratch[484];
} frame;

static int call(const int *words) {
    int result;
    __asm__ volatile("push %%ebp; mov 4(%%eax), %%ebx; mov 8(%%eax), %%ecx; mov 12(%%eax), %%edx; mov 16(%%eax), %%esi;"
                     "mov 20(%%eax), %%edi; mov 24(%%eax), %%ebp; mov (%%eax), %%eax; int $0x80; pop %%ebp"
                     : "=a"(result)
                     : "a"(words)
                     : "ebx", "ecx", "edx", "esi", "edi", "memory");
    return result;
}

void _start(void) {
    char *scratch = frame.scratch;
    call((int[7]){WRITE, 1, (int)&scratch, sizeof scratch});
    while (call((int[7]){READ, 0, (int)&frame, sizeof frame}) == sizeof frame) {
        frame.number = call(&frame.number);
        call((int[7]){WRITE, 1, (int)&frame, sizeof frame});
    }
    call((int[7]){EXIT});
}
