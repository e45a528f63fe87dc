// lld has no hook between building its image and writing it, but it asks LLVM for the buffer through
// one function. build.rs has the linker wrap that function, so that we can hand out our own buffer.
//
// The rewrite waits until lld has returned and freed its memory: the peak is then the greater of the
// two, and not their sum.
#include "lld_shim.h"

#include <lld/Common/Driver.h>
#include <llvm/Support/FileOutputBuffer.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/raw_ostream.h>
#include <malloc.h>

LLD_HAS_DRIVER(elf)

// What lld's own `main` calls. No header declares it.
namespace lld {
int unsafeLldMain(llvm::ArrayRef<const char *>, llvm::raw_ostream &, llvm::raw_ostream &, llvm::ArrayRef<DriverDef>,
                  bool exitEarly);
}

using llvm::FileOutputBuffer;
using llvm::StringRef;
using llvm::sys::fs::mapped_file_region;
using BufferOrError = llvm::Expected<std::unique_ptr<FileOutputBuffer>>;

namespace {

int imageFd = -1;

class ImageBuffer final : public FileOutputBuffer {
public:
  ImageBuffer(StringRef path, mapped_file_region region) : FileOutputBuffer(path), region(std::move(region)) {}

  uint8_t *getBufferStart() const override { return reinterpret_cast<uint8_t *>(region.data()); }
  uint8_t *getBufferEnd() const override { return getBufferStart() + region.size(); }
  size_t getBufferSize() const override { return region.size(); }
  llvm::Error commit() override { return llvm::Error::success(); }

private:
  mapped_file_region region;
};

} // namespace

BufferOrError realCreate(StringRef, size_t, unsigned) asm("__real_" CREATE_BUFFER);
BufferOrError create(StringRef, size_t, unsigned) asm("__wrap_" CREATE_BUFFER);
void realUnlinkAsync(StringRef) asm("__real_" UNLINK_ASYNC);
void unlinkAsync(StringRef) asm("__wrap_" UNLINK_ASYNC);

BufferOrError create(StringRef path, size_t size, unsigned flags) {
  // lld also makes buffers to see whether a path is writable. Only the image is executable.
  if (imageFd == -1 || !(flags & FileOutputBuffer::F_executable))
    return realCreate(path, size, flags);
  std::error_code error = llvm::sys::fs::resize_file(imageFd, size);
  if (error)
    return llvm::errorCodeToError(error);
  mapped_file_region region(imageFd, mapped_file_region::readwrite, size, 0, error);
  if (error)
    return llvm::errorCodeToError(error);
  return std::make_unique<ImageBuffer>(path, std::move(region));
}

// lld deletes the old output early. It must outlive a rewrite that fails.
void unlinkAsync(StringRef path) {
  if (imageFd == -1)
    realUnlinkAsync(path);
}

int hotlink_lld_link(int argc, const char *const *argv, int image_fd) {
  imageFd = image_fd;
  const lld::DriverDef driver{lld::Gnu, &lld::elf::link};
  // With no rewrite to follow, the process ends there, and need not free anything.
  if (imageFd == -1)
    return lld::unsafeLldMain({argv, argv + argc}, llvm::outs(), llvm::errs(), driver, /*exitEarly=*/true);
  lld::Result result = lld::lldMain({argv, argv + argc}, llvm::outs(), llvm::errs(), driver);
  llvm::outs().flush();
  malloc_trim(0);
  return result.retCode;
}
