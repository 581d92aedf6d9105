// Preloaded, it steps the wall clock of the test's own processes: the size of the file `clock`, less
// one, is the offset in days. The machine's clock is left alone.
#define _GNU_SOURCE
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
  struct stat file;
  int status = syscall(SYS_clock_gettime, clock, now);
  if (clock == CLOCK_REALTIME && stat("clock", &file) == 0) now->tv_sec += (file.st_size - 1) * 86400;
  return status;
}
