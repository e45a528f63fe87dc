// Runs OpenSSL's hand-written assembly, zstd, libstdc++ and glibc, and prints digests of the results.
#include <openssl/bn.h>
#include <openssl/ec.h>
#include <openssl/evp.h>
#include <openssl/obj_mac.h>
#include <zstd.h>

#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>

static void show(const char *label, const void *bytes, size_t size, const char *algorithm = "SHA256") {
  unsigned char digest[EVP_MAX_MD_SIZE];
  if (!EVP_Q_digest(nullptr, algorithm, nullptr, bytes, size, digest, &size)) throw std::runtime_error(algorithm);
  printf("%-18s", label);
  for (size_t index = 0; index < size; index++) printf("%02x", digest[index]);
  printf("\n");
}

static void encrypt(const char *name, const std::string &text) {
  auto input = reinterpret_cast<const unsigned char *>(text.data());
  std::basic_string<unsigned char> output(text.size() + 64, 0);
  EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
  int size = 0;
  if (!EVP_EncryptInit(context, EVP_get_cipherbyname(name), input, input + 64) ||
      !EVP_EncryptUpdate(context, output.data(), &size, input, text.size()))
    throw std::runtime_error(name);
  show(name, output.data(), size);
  EVP_CIPHER_CTX_free(context);
}

static void multiply(int curve, const std::string &text) {
  EC_GROUP *group = EC_GROUP_new_by_curve_name(curve);
  EC_POINT *point = EC_POINT_new(group);
  BIGNUM *factor = BN_bin2bn(reinterpret_cast<const unsigned char *>(text.data()), 30, nullptr);
  unsigned char encoded[200];
  if (!EC_POINT_mul(group, point, factor, nullptr, nullptr, nullptr)) throw std::runtime_error("curve");
  size_t size = EC_POINT_point2oct(group, point, POINT_CONVERSION_UNCOMPRESSED, encoded, sizeof encoded, nullptr);
  show(OBJ_nid2sn(curve), encoded, size);
  BN_free(factor), EC_POINT_free(point), EC_GROUP_free(group);
}

static void compress(int level, const std::string &text) {
  std::string packed(ZSTD_compressBound(text.size()), 0), unpacked(text.size(), 0);
  packed.resize(ZSTD_compress(packed.data(), packed.size(), text.data(), text.size(), level));
  ZSTD_decompress(unpacked.data(), unpacked.size(), packed.data(), packed.size());
  if (unpacked != text) throw std::runtime_error("zstd");
  show("zstd", packed.data(), packed.size());
}

int main() {
  std::ostringstream stream;
  for (long number = 1; number < 4000; number++) {
    char field[80];
    snprintf(field, sizeof field, "%-8lx|%+.9e|%5.3s|", number * number, 1.0 / number, "text");
    stream << field << std::stod(field + 9) << ' ';
    try {
      stream << std::stoi(field);
    } catch (const std::invalid_argument &error) {
      stream << error.what();
    }
  }
  const std::string text = stream.str();
  for (const char *name : {"MD5", "SHA1", "SHA256", "SHA512", "SHA3-256", "BLAKE2b512", "SM3"})
    show(name, text.data(), text.size(), name);
  for (const char *name : {"aes-128-cbc", "aes-256-ctr", "aes-128-gcm", "aes-128-xts", "chacha20-poly1305",
                           "camellia-128-cbc", "des-ede3-cbc"})
    encrypt(name, text);
  for (int curve : {NID_X9_62_prime256v1, NID_secp384r1, NID_sect283k1}) multiply(curve, text);
  for (int level : {1, 5, 12, 19}) std::thread(compress, level, text).join();
}
