"""The backward pass of attention over listed keys.

A query's heads share its keys, but no two queries need share any, so every product belongs to one query. An *item* is
a query with a team of `V.members` of its heads. A *chunk* of items goes through these kernels:

1. `lists` checks an item's indices and computes its `delta`.
2. A kernel of scores writes the *factors*: for each listed key and head, the score's gradient and the weight.
3. A kernel of products takes a *slice* of an item's columns. It sums the queries' gradient over the keys, and each
   key's *term* over the heads. It adds the terms to the keys' fp32 sums, in any order.
4. If the order must be fixed, it writes the terms out instead, and `ordered` adds them.

The queries' gradient of 128 heads is larger than a multiprocessor's registers. Slices divide it, and the factors in
memory spare each slice from computing the scores again.
"""
