// A sum and a message on ucc_rs, from C++ with libtorch and no Python.
//
// Run each rank as: all_reduce RANK SIZE FILE
// The ranks meet in FILE, which all of them must see.
#include <ATen/ops/full.h>
#include <ucc_rs/backend.h>

#include <iostream>
#include <string>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <vector>

namespace {

void run(int rank, int size, const std::string& file) {
  const auto store = c10::make_intrusive<c10d::FileStore>(file, size);
  const auto backend = ucc_rs::create_backend(store, rank, size, std::chrono::seconds(60));

  std::vector<at::Tensor> sum{at::full({1 << 20}, rank + 1.0)};
  backend->allreduce(sum)->wait();

  std::vector<at::Tensor> own{at::full({}, rank)}, neighbour{at::full({}, -1)};
  const auto sent = backend->send(own, (rank + 1) % size, /*tag=*/0);
  backend->recv(neighbour, (rank + size - 1) % size, /*tag=*/0)->wait();
  sent->wait();

  std::cout << c10::str("rank ", rank, ": the mean sum is ", sum[0].mean().item<float>(),
                        ", and the message came from rank ", neighbour[0].item<int>(), "\n");
  backend->shutdown();
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) {
    std::cerr << "usage: all_reduce RANK SIZE FILE\n";
    return 2;
  }
  try {
    run(std::stoi(arguments[1]), std::stoi(arguments[2]), arguments[3]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
