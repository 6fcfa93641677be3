// Which devices may reach each other's memory.
#include <set>

#include "driver.h"

namespace standin {
namespace {

// Each pair is a device, and a peer whose allocations it may use.
auto& enabled = immortal<std::set<std::pair<int, int>>>();

void can_access(int* can, int device, int peer) {
  check_device(device);
  check_device(peer);
  out(can) = can_be_peers(device, peer);
}

void enable(Handle context, unsigned flags) {
  const int device = current_device(), peer = device_of(context);
  require(flags == 0, "flags must be zero");
  require(device != peer, "a context is not its own peer", kInvalidDevice);
  if (!can_be_peers(device, peer)) fail(kPeerAccessUnsupported);
  if (!enabled.emplace(device, peer).second) fail(kPeerAccessAlreadyEnabled);
}

void disable(Handle context) {
  if (!enabled.erase({current_device(), device_of(context)})) fail(kPeerAccessNotEnabled);
}

}  // namespace

bool can_be_peers(int device, int peer) { return device != peer && !disabled("peer"); }

bool peer_access_enabled(int device, int peer) { return enabled.count({device, peer}); }

void reset_peers(int device) {
  for (int other = 0; other < static_cast<int>(settings().visible.size()); ++other) {
    enabled.erase({device, other});
    enabled.erase({other, device});
  }
}

void define_peers() {
  define<can_access>("cuDeviceCanAccessPeer", kInit);
  define<enable>("cuCtxEnablePeerAccess", kContext);
  define<disable>("cuCtxDisablePeerAccess", kContext);
}

}  // namespace standin
