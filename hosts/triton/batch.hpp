// Running several requests as one: their rows end to end, padded to one length if the model allows that.
#pragma once

#include <span>
#include <vector>

#include "hosts/triton/request.hpp"
#include "hosts/triton/staging.hpp"

namespace castiron::triton {

struct Member {
  Request* request;
  int64_t rows = 1;
  int64_t length = 0;  // along the pad axis
  // Its other sizes. Only requests with the same can share a run, and none if this is empty.
  std::vector<int64_t> key;
};
using Batch = std::vector<Member>;

// Requests of like lengths go together. A batch may hold a quarter more positions than its requests do, and
// `free_padding` beyond that, which stands for the cost of one more run.
std::vector<Batch> form_batches(const std::vector<Request*>& requests, const Config& config,
                                int64_t free_padding);

int64_t rows_of(std::span<const Member> batch);

// One input of the whole batch, in `staging`. `length` is at least every member's.
View merge_input(std::span<const Member> batch, const Config& config, size_t position, int64_t length,
                 Staging& staging);

// Throws unless an output of the whole batch has its rows and its length where they are expected.
void check_output(const View& merged, const Port& port, const Config& config, int64_t rows, int64_t length);
// Gives a member its part of that output, which starts at `first_row`.
void deal_output(const View& merged, const Port& port, const Config& config, const Member& member,
                 int64_t first_row);

}  // namespace castiron::triton
