{low: 2, high: 1}
