// Lets collectives write into conjugated and negated views.
#pragma once

namespace ucc_rs {

// PyTorch's dispatcher replaces a view such as `tensor.conj()` with a copy before a c10d operator
// runs, and does not know that the operator writes to it, so the result would be lost. This makes
// such views reach our backend as they are. Groups of other backends still get the copy.
void let_lazy_views_through();

}  // namespace ucc_rs
