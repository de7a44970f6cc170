{low: -1, high: 1}
