// Deep inline stacks, landing pads, and more than 127 abbreviations.
#include <algorithm>
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

extern "C" long other(long value);
volatile long sink;

int main(int argc, char **) {
  std::map<std::string, std::vector<long>> groups;
  for (long value = argc; value < 60; value++) {
    try {
      if (other(value) == 7) throw std::runtime_error("seven");
      groups[std::to_string(value % 4)].push_back(other(value));
    } catch (const std::exception &error) {
      groups[error.what()].push_back(value);
    }
  }
  for (auto &[name, values] : groups) {
    std::sort(values.begin(), values.end());
    std::printf("%s %ld\n", name.c_str(), values.back());
  }
}
