// Runs programs for the tests' own process, whose memory it borrows a page at a time. See emulation.py.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "levels.h"
#include "program.h"

namespace {

constexpr int64_t PAGE = 4096, MOST_PAGES = 1 << 18;
enum Message : int64_t { WANTED, CHANGED, DONE };
struct Borrowed {
  char* address;
  char original[PAGE];
}* borrowed;
int64_t count;
std::atomic_flag busy = ATOMIC_FLAG_INIT;

void receive(void* into, size_t size) {
  for (ssize_t got; size; size -= got, into = static_cast<char*>(into) + got) {
    if ((got = read(0, into, size)) <= 0) _exit(0);
  }
}

void send(const void* from, size_t size) {
  if (write(1, from, size) != ssize_t(size)) _exit(1);
}

void send(Message kind, int64_t value) {
  int64_t words[] = {kind, value};
  send(words, sizeof(words));
}

void* fresh(size_t size) {
  return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

// The page appears whole, since another thread may be about to read it.
void borrow(int, siginfo_t* fault, void*) {
  char* address = reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(fault->si_addr) & -PAGE);
  while (busy.test_and_set()) std::this_thread::yield();
  if (unsigned char resident; mincore(address, PAGE, &resident)) {
    if (count == MOST_PAGES) _exit(2);
    Borrowed& page = borrowed[count++];
    send(WANTED, reinterpret_cast<int64_t>(page.address = address));
    receive(page.original, PAGE);
    void* copy = std::memcpy(fresh(PAGE), page.original, PAGE);
    if (mremap(copy, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, address) != address) _exit(3);
  }
  busy.clear();
}

}  // namespace

// The C library's clears whole lines with `dc zva`, which qemu 7.2 does not resume correctly after a fault.
extern "C" void* __wrap_memset(void* target, int value, size_t size) {
  for (size_t i = 0; i < size; i++) static_cast<volatile char*>(target)[i] = value;
  return target;
}

int main(int, char** arguments) {
  borrowed = static_cast<Borrowed*>(fresh(MOST_PAGES * sizeof(Borrowed)));
  struct sigaction action = {};
  action.sa_sigaction = borrow, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  send(DONE, regraft::can_run(arguments[1]));
  for (int64_t given[8]; receive(given, sizeof(given)), true;) {
    regraft::Counts counts{given[3], given[4], given[5], reinterpret_cast<int64_t*>(given[7])};
    int64_t waits = regraft::run_program(reinterpret_cast<int64_t*>(given[0]), given[1], given[2], counts, given[6]);
    for (; count; count--) {
      const Borrowed& page = borrowed[count - 1];
      if (std::memcmp(page.address, page.original, PAGE)) {
        send(CHANGED, reinterpret_cast<int64_t>(page.address)), send(page.original, PAGE), send(page.address, PAGE);
      }
      munmap(page.address, PAGE);
    }
    send(DONE, waits);
  }
}
