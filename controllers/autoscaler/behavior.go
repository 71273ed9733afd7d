package autoscaler

import (
	"math"
	"slices"
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

// longestWindow is the longest stabilization window or policy period that the API allows.
const longestWindow = time.Hour

// A memory is an autoscaler's recent past. It starts with the present size as a proposal, so that after a
// restart nothing shrinks until a full window has been seen.
type memory struct {
	owner     types.UID
	proposals []sample
	// changes holds the differences that were made, which are negative for scaling down.
	changes []sample
}

type sample struct {
	at time.Time
	n  int32
}

// rulesOf fills in the defaults of a spec's behaviour.
func rulesOf(spec *autoscalingv2.HorizontalPodAutoscalerSpec) (up, down autoscalingv2.HPAScalingRules) {
	behavior := ptr.Deref(spec.Behavior, autoscalingv2.HorizontalPodAutoscalerBehavior{})
	up, down = ptr.Deref(behavior.ScaleUp, up), ptr.Deref(behavior.ScaleDown, down)
	whole := autoscalingv2.HPAScalingPolicy{Type: autoscalingv2.PercentScalingPolicy, Value: 100, PeriodSeconds: 15}
	if len(up.Policies) == 0 {
		up.Policies = []autoscalingv2.HPAScalingPolicy{whole, {Type: autoscalingv2.PodsScalingPolicy, Value: 4, PeriodSeconds: 15}}
	}
	if len(down.Policies) == 0 {
		down.Policies = []autoscalingv2.HPAScalingPolicy{whole}
	}
	up.StabilizationWindowSeconds = new(ptr.Deref(up.StabilizationWindowSeconds, 0))
	down.StabilizationWindowSeconds = new(ptr.Deref(down.StabilizationWindowSeconds, 300))
	return up, down
}

// decide turns a proposal into a size, and returns the AbleToScale and ScalingLimited conditions.
func (m *memory) decide(spec *autoscalingv2.HorizontalPodAutoscalerSpec, current, proposal int32, now time.Time) (size int32, ability, limit verdict) {
	if m.proposals == nil {
		m.proposals = []sample{{now, current}}
	}
	stale := func(s sample) bool { return now.Sub(s.at) > longestWindow }
	m.proposals, m.changes = slices.DeleteFunc(m.proposals, stale), slices.DeleteFunc(m.changes, stale)
	up, down := rulesOf(spec)
	atLeast, atMost := proposal, proposal
	for _, s := range m.proposals {
		if s.within(*up.StabilizationWindowSeconds, now) {
			atLeast = min(atLeast, s.n)
		}
		if s.within(*down.StabilizationWindowSeconds, now) {
			atMost = max(atMost, s.n)
		}
	}
	m.proposals = append(m.proposals, sample{now, proposal})

	stable := min(max(current, atLeast), atMost)
	ability = verdict{true, "ReadyForNewScale", "recommended size matches current size"}
	if stable > proposal {
		ability = verdict{true, "ScaleDownStabilized", "recent recommendations were higher than the current one"}
	} else if stable < proposal {
		ability = verdict{true, "ScaleUpStabilized", "recent recommendations were lower than the current one"}
	}
	floor, ceiling, least := m.reach(down, current, -1, now), m.reach(up, current, +1, now), ptr.Deref(spec.MinReplicas, 1)
	switch {
	case stable > ceiling && ceiling < spec.MaxReplicas:
		return ceiling, ability, verdict{true, "ScaleUpLimit", "the desired replica count is increasing faster than the maximum scale rate"}
	case stable > spec.MaxReplicas:
		return spec.MaxReplicas, ability, verdict{true, "TooManyReplicas", "the desired replica count is more than the maximum replica count"}
	case stable < floor && floor > least:
		return floor, ability, verdict{true, "ScaleDownLimit", "the desired replica count is decreasing faster than the maximum scale rate"}
	case stable < least:
		return least, ability, verdict{true, "TooFewReplicas", "the desired replica count is less than the minimum replica count"}
	}
	return stable, ability, verdict{false, "DesiredWithinRange", "the desired count is within the acceptable range"}
}

func (s sample) within(seconds int32, now time.Time) bool {
	return now.Sub(s.at) < time.Duration(seconds)*time.Second
}

// reach returns the furthest size that the policies allow now, in a direction of +1 or -1.
func (m *memory) reach(rules autoscalingv2.HPAScalingRules, current int32, direction float64, now time.Time) int32 {
	steps := make([]float64, len(rules.Policies))
	for i, policy := range rules.Policies {
		start := float64(current)
		for _, change := range m.changes {
			if change.within(policy.PeriodSeconds, now) {
				start -= float64(change.n)
			}
		}
		allowed := float64(policy.Value)
		if policy.Type == autoscalingv2.PercentScalingPolicy {
			allowed = math.Ceil(start * allowed / 100)
		}
		steps[i] = max(allowed-direction*(float64(current)-start), 0)
	}
	step := slices.Max(steps)
	switch ptr.Deref(rules.SelectPolicy, autoscalingv2.MaxChangePolicySelect) {
	case autoscalingv2.DisabledPolicySelect:
		step = 0
	case autoscalingv2.MinChangePolicySelect:
		step = slices.Min(steps)
	}
	return replicas(float64(current) + direction*step)
}

// replicas rounds up to a count, and forgives the dust of floating point.
func replicas(n float64) int32 { return int32(min(max(math.Ceil(n-1e-9), 0), math.MaxInt32)) }
