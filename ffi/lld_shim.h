// lld, linked into the hotlink program. Not part of the library's interface.
#ifndef HOTLINK_LLD_SHIM_H
#define HOTLINK_LLD_SHIM_H

#ifdef __cplusplus
extern "C" {
#endif

// Runs lld and returns its exit status. Unless `image_fd` is -1, the image goes to that empty file and
// the file that -o names is left alone. Call it once in a process.
int hotlink_lld_link(int argc, const char *const *argv, int image_fd);

#ifdef __cplusplus
}
#endif

#endif
