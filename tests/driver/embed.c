// Uses the library as a linker would, and abuses it as none should. Usage: embed IN OUT
#include <hotlink.h>

#undef NDEBUG
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static uint8_t image[1 << 20];
static size_t size;

static hotlink_options *parse(const char *first, const char *second) {
  const char *arguments[] = {first, second};
  hotlink_options *options = NULL;
  assert(hotlink_options_new(arguments, second ? 2 : 1, &options, NULL) == HOTLINK_OK);
  return options;
}

static void *rewrite(void *options) {
  hotlink_output *output = NULL;
  assert(hotlink_rewrite(options, image, size, &output, NULL) == HOTLINK_OK);
  return output;
}

static void expect_failure(const hotlink_options *options, const uint8_t *bytes, size_t count,
                           hotlink_status status, const char *words) {
  hotlink_output *output = NULL;
  hotlink_error *error = NULL;
  assert(hotlink_rewrite(options, bytes, count, &output, &error) == status);
  assert(!output && strstr(hotlink_error_message(error), words));
  hotlink_error_free(error);
}

static void survive_mistakes(const hotlink_options *options) {
  const char *no_word = NULL, *unknown = "--hotlink-nonsense";
  hotlink_options *unset = NULL;
  assert(hotlink_options_new(NULL, 1, &unset, NULL) == HOTLINK_NULL_ARGUMENT);
  assert(hotlink_options_new(&no_word, 1, &unset, NULL) == HOTLINK_NULL_ARGUMENT);
  assert(hotlink_options_new(&unknown, 1, &unset, NULL) == HOTLINK_BAD_OPTIONS);
  assert(!unset);
  assert(hotlink_rewrite(options, image, size, NULL, NULL) == HOTLINK_NULL_ARGUMENT);
  assert(!hotlink_output_image(NULL) && !hotlink_output_size(NULL) && !hotlink_options_build_id_size(NULL));
  assert(!hotlink_output_warning(NULL, 0) && !hotlink_output_dependency(NULL, 0) && !hotlink_error_message(NULL));
  hotlink_output *order = NULL;
  assert(hotlink_symbol_order(NULL, &order, NULL) == HOTLINK_NULL_ARGUMENT);
  assert(hotlink_symbol_order(options, &order, NULL) == HOTLINK_OK && !hotlink_output_size(order));
  hotlink_output_free(order);
  hotlink_options_free(NULL);
  hotlink_output_free(NULL);
  hotlink_error_free(NULL);

  expect_failure(NULL, image, size, HOTLINK_NULL_ARGUMENT, "options");
  expect_failure(options, NULL, size, HOTLINK_NULL_ARGUMENT, "image");
  expect_failure(options, image, size / 2, HOTLINK_BAD_IMAGE, "");
  hotlink_options *missing = parse("--hotlink-profile=missing", NULL);
  expect_failure(missing, image, size, HOTLINK_IO_ERROR, "missing");
  hotlink_options_free(missing);
}

int main(int argc, char **argv) {
  assert(argc == 3);
  FILE *in = fopen(argv[1], "rb"), *out = fopen(argv[2], "wb");
  size = fread(image, 1, sizeof image, in);
  hotlink_options *options = parse("--hotlink-profile=app.fdata", "--strip-all");
  survive_mistakes(options);

  pthread_t thread;
  void *other;
  assert(!pthread_create(&thread, NULL, rewrite, options));
  hotlink_output *output = rewrite(options);
  assert(!pthread_join(thread, &other));
  size_t count = hotlink_output_size(output);
  assert(count == hotlink_output_size(other));
  assert(!memcmp(hotlink_output_image(output), hotlink_output_image(other), count));
  assert(!strcmp(hotlink_output_dependency(output, 0), "app.fdata") && !hotlink_output_dependency(output, 1));
  assert(fwrite(hotlink_output_image(output), 1, count, out) == count);

  hotlink_output_free(output);
  hotlink_output_free(other);
  hotlink_options_free(options);
  puts(hotlink_version());
  return fclose(in) || fclose(out);
}
