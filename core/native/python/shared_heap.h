// A heap with an eventfd, through which a thread that must not take the GIL can notify Python.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "heap/heap.h"

namespace arena {

class SharedHeap : public Heap {
 public:
  SharedHeap(std::unique_ptr<Device> device, const HeapOptions& options)
      : Heap(std::move(device), options), released_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (released_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  ~SharedHeap() { ::close(released_); }

  // Becomes readable when the heap is closed and nothing needs its memory mapped any more.
  int released_fd() const { return released_; }

  // Takes the result of drop, drop_address or drop_view.
  void after_drop(bool was_last) {
    if (was_last) eventfd_write(released_, 1);
  }

 private:
  const int released_;
};

}  // namespace arena
