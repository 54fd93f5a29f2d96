// Whether a call would write to the same memory twice.
#pragma once

#include "tensors/operand.h"

namespace ucc_rs {

// Refuses an operand in which two elements share memory.
void require_no_self_overlap(const Operand& output);

// Refuses outputs that share an element. Views that only interleave, such as the columns of one
// matrix, pass. `outputs` are not empty tensors, and are sorted by address.
void require_disjoint(c10::ArrayRef<const Operand*> outputs);

}  // namespace ucc_rs
