{low: 2, high: 2}
