package job

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
)

// indexes is a set of completion indexes, as rising ranges that do not touch.
type indexes []span

type span struct{ first, last int }

// parseIndexes reads a list such as "1,3-5". It drops what is malformed or not below the limit.
func parseIndexes(text string, limit int) (set indexes) {
	for part := range strings.SplitSeq(text, ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.Atoi(from)
		last, lastErr := strconv.Atoi(to)
		if last = min(last, limit-1); firstErr == nil && lastErr == nil && first <= last {
			set = append(set, span{first, last})
		}
	}
	return set.merged()
}

func (set indexes) merged() (out indexes) {
	for _, s := range slices.SortedFunc(slices.Values(set), func(a, b span) int { return cmp.Compare(a.first, b.first) }) {
		if n := len(out); n > 0 && s.first <= out[n-1].last+1 {
			out[n-1].last = max(out[n-1].last, s.last)
		} else {
			out = append(out, s)
		}
	}
	return out
}

func (set indexes) with(index int) indexes {
	return append(slices.Clip(set), span{index, index}).merged()
}

func (set indexes) has(index int) bool {
	i, _ := slices.BinarySearchFunc(set, index, func(s span, index int) int { return cmp.Compare(s.last, index) })
	return i < len(set) && set[i].first <= index
}

func (set indexes) size() (n int) {
	for _, s := range set {
		n += s.last - s.first + 1
	}
	return n
}

// shared counts the indexes that two sets have in common.
func (set indexes) shared(other indexes) int {
	return set.size() + other.size() - slices.Concat(set, other).merged().size()
}

func (set indexes) String() string {
	parts := make([]string, len(set))
	for i, s := range set {
		switch parts[i] = strconv.Itoa(s.first); s.last - s.first {
		case 0:
		case 1:
			parts[i] += "," + strconv.Itoa(s.last)
		default:
			parts[i] += "-" + strconv.Itoa(s.last)
		}
	}
	return strings.Join(parts, ",")
}
