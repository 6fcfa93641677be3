// The CUDA streams that a framework allocates on.
//
// Some are lasting: the framework never destroys them, or the client holds an object that owns
// them. The others, such as an ExternalStream, may be destroyed at any time, so their handles go
// to the driver only during an allocation on that very stream.
#pragma once

#include <algorithm>
#include <map>

#include "devices/device.h"

namespace arena {

class FrameworkStreams {
 public:
  FrameworkStreams(Device& device, Stream home) : device_(device), home_(home) {}

  // False if the stream was known already.
  bool add(Stream stream, bool lasting) {
    const bool added = lasting_.emplace(stream, lasting).second;
    lasting_.emplace(kDefaultStream, true);  // it can read a tensor without ever allocating
    return added;
  }
  void remove(Stream stream) {
    if (stream != kDefaultStream) lasting_.erase(stream);
  }
  bool contains(Stream stream) const { return lasting_.count(stream); }
  const std::map<Stream, bool>& all() const { return lasting_; }

  bool may_be_destroyed(Stream stream) const {
    const auto found = lasting_.find(stream);
    return found == lasting_.end() ? stream == kEveryStream : !found->second;
  }
  // The stream of the allocation in progress, or 0.
  void set_caller(Stream stream) { caller_ = stream; }
  // The stream if the driver may be given it now, and otherwise the arena's own.
  Stream or_home(Stream stream) const {
    return stream != caller_ && may_be_destroyed(stream) ? home_ : stream;
  }
  // The name under which Python may wait for the stream later.
  Stream or_every(Stream stream) const { return may_be_destroyed(stream) ? kEveryStream : stream; }

  // Whether work queued on `stream` now is certain to follow what all the others have queued.
  bool follows_all(Stream stream) const {
    return !may_be_destroyed(stream) &&
           std::all_of(lasting_.begin(), lasting_.end(), [&](const auto& entry) {
             const auto [other, lasting] = entry;
             return other == stream ||
                    (lasting && !device_.capture_of(other) && device_.follows(stream, other));
           });
  }

 private:
  Device& device_;
  const Stream home_;
  Stream caller_ = 0;
  std::map<Stream, bool> lasting_;
};

}  // namespace arena
