// hotlink: a post-link optimizer for a linker to call on its finished image. See docs/embedding.md.
//
// - A call that can fail returns a status. On success it stores its result. Otherwise it stores an
//   error, unless `error_out` is NULL; free that with `hotlink_error_free`.
// - Every pointer is NULL or valid. NULL gives HOTLINK_NULL_ARGUMENT, NULL or 0, and may be freed.
// - Strings and bytes live as long as the handle that they came from.
// - The library keeps no global state, and never exits or unwinds into its caller.
//
// Generated from src/capi/mod.rs by `UPDATE_HEADER=1 cargo test --test driver header`.

#ifndef HOTLINK_H
#define HOTLINK_H

#include <stddef.h>
#include <stdint.h>

// How a call ended. Later releases may add failures.
typedef enum hotlink_status {
  HOTLINK_OK = 0,
  // The image is sound, but hotlink cannot serve it. The linker should write its plain output.
  HOTLINK_DECLINED = 1,
  HOTLINK_NULL_ARGUMENT = 2,
  HOTLINK_BAD_OPTIONS = 3,
  HOTLINK_BAD_IMAGE = 4,
  HOTLINK_BAD_PROFILE = 5,
  // A file cannot be read or written.
  HOTLINK_IO_ERROR = 6,
  // The result fails `--hotlink-require` or `--hotlink-verify`.
  HOTLINK_REJECTED = 7,
  // A fault in hotlink itself.
  HOTLINK_INTERNAL_ERROR = 8,
} hotlink_status;

// Why a call failed.
typedef struct hotlink_error hotlink_error;

// Parsed options. Several threads may use them at once.
typedef struct hotlink_options hotlink_options;

// A rewritten image, with its warnings and the names of the files that were read.
typedef struct hotlink_output hotlink_output;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *hotlink_version(void);

// Parses the arguments that the linker leaves to hotlink: every `--hotlink-NAME[=VALUE]`, and
// `--strip-all`, `--strip-debug`, `--discard-all` and `--build-id=STYLE`, where STYLE is `none`,
// `fast`, `md5`, `sha1`, `sha256` or `0xHEX`. `--output=FILE` says where the image will go; split
// DWARF is written beside it. `--gathered` says that the linker follows `hotlink_symbol_order`.
// Free the result with `hotlink_options_free`.
enum hotlink_status hotlink_options_new(const char *const *arguments,
                                        size_t count,
                                        struct hotlink_options **options_out,
                                        struct hotlink_error **error_out);

// How many zero bytes the linker must emit as the build ID; the surplus becomes program headers.
// It is 0 if the options have no `--build-id`.
size_t hotlink_options_build_id_size(const struct hotlink_options *options);

void hotlink_options_free(struct hotlink_options *options);

// Optional, before an x86-64 link: the symbols whose sections the linker should put side by side, so
// that the file grows less. The output's bytes are their names, one on each line; it has none if
// there is little to gain. Free it with `hotlink_output_free`.
enum hotlink_status hotlink_symbol_order(const struct hotlink_options *options,
                                         struct hotlink_output **output_out,
                                         struct hotlink_error **error_out);

// Rewrites an ELF image that was linked with `--emit-relocs`. The image is only read, and only
// during the call. Free the result with `hotlink_output_free`.
enum hotlink_status hotlink_rewrite(const struct hotlink_options *options,
                                    const uint8_t *image,
                                    size_t size,
                                    struct hotlink_output **output_out,
                                    struct hotlink_error **error_out);

// The file to write. It has `hotlink_output_size` bytes.
const uint8_t *hotlink_output_image(const struct hotlink_output *output);

size_t hotlink_output_size(const struct hotlink_output *output);

// A warning to print, or NULL if `index` is past the last.
const char *hotlink_output_warning(const struct hotlink_output *output, size_t index);

// A path to add to `--dependency-file`, or NULL if `index` is past the last.
const char *hotlink_output_dependency(const struct hotlink_output *output, size_t index);

void hotlink_output_free(struct hotlink_output *output);

// The cause, in words for the person who ran the link.
const char *hotlink_error_message(const struct hotlink_error *error);

void hotlink_error_free(struct hotlink_error *error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* HOTLINK_H */
