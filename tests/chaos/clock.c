/* A wall clock that jumps once, for the processes that preload this library. The machine's own is never set.
 *
 * The file `jump`, beside the library, holds two 64-bit numbers: the real second of the jump, and its size.
 * As after a real jump, monotonic clocks are untouched, a file that was written before it keeps its time, and
 * one that is written after it gets the new time. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

/* A time that a program sets is stored this much later, to tell it from one that the kernel stamped. */
#define MARK (1LL << 32)
#define REAL(name) ({ static __typeof__(name) *found; found ? found : (found = dlsym(RTLD_NEXT, #name)); })

static volatile const struct { int64_t at, by; } *jump;

__attribute__((constructor)) static void map_jump(void) {
  Dl_info library;
  char path[PATH_MAX];
  dladdr(map_jump, &library);
  int folder = strrchr(library.dli_fname, '/') - library.dli_fname;
  snprintf(path, sizeof path, "%.*s/jump", folder, library.dli_fname);
  int file = open(path, O_RDONLY);
  void *mapped = mmap(NULL, sizeof *jump, PROT_READ, MAP_SHARED, file, 0);
  if (mapped != MAP_FAILED) jump = mapped;
  close(file);
}

static time_t shown(time_t real) {
  if (real >= MARK) return real - MARK;
  return jump && real >= jump->at ? real + jump->by : real;
}

int clock_gettime(clockid_t clock, struct timespec *now) {
  int failed = REAL(clock_gettime)(clock, now);
  if (!failed && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)) now->tv_sec = shown(now->tv_sec);
  return failed;
}

int gettimeofday(struct timeval *now, void *zone) {
  int failed = REAL(gettimeofday)(now, zone);
  if (!failed) now->tv_sec = shown(now->tv_sec);
  return failed;
}

time_t time(time_t *into) {
  time_t now = shown(REAL(time)(NULL));
  if (into) *into = now;
  return now;
}

/* These four are what Python calls. */
#define SHOW_FILE_TIMES(name, parameters, arguments)        \
  int name parameters {                                     \
    int failed = REAL(name) arguments;                      \
    if (failed) return failed;                              \
    status->st_atime = shown(status->st_atime);             \
    status->st_mtime = shown(status->st_mtime);             \
    status->st_ctime = shown(status->st_ctime);             \
    return 0;                                               \
  }
SHOW_FILE_TIMES(stat64, (const char *path, struct stat64 *status), (path, status))
SHOW_FILE_TIMES(lstat64, (const char *path, struct stat64 *status), (path, status))
SHOW_FILE_TIMES(fstat64, (int file, struct stat64 *status), (file, status))
SHOW_FILE_TIMES(fstatat64, (int at, const char *path, struct stat64 *status, int flags), (at, path, status, flags))

static const struct timespec *marked(const struct timespec *times, struct timespec *copy) {
  if (!times) return NULL;
  for (int index = 0; index < 2; index++) {
    copy[index] = times[index];
    copy[index].tv_sec += MARK;
  }
  return copy;
}

int utimensat(int at, const char *path, const struct timespec times[2], int flags) {
  struct timespec copy[2];
  return REAL(utimensat)(at, path, marked(times, copy), flags);
}

int futimens(int file, const struct timespec times[2]) {
  struct timespec copy[2];
  return REAL(futimens)(file, marked(times, copy));
}
