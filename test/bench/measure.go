package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"wherry.dev/wherry/test/lab"
)

const (
	idleAfter  = 30 * time.Second
	idleWindow = time.Minute
)

// A trial is an action that is timed several times.
type trial struct {
	name   string
	rounds int
	act    func(s *session, ctx context.Context, name string) error
	// undo follows each round, unless it is nil.
	undo func(*session, context.Context) error
}

var (
	podTrial        = trial{name: "pods", rounds: 9, act: (*session).pod}
	serviceTrial    = trial{name: "Services", rounds: 5, act: (*session).service}
	deploymentTrial = trial{name: "Deployments", rounds: 9, act: (*session).deployment, undo: (*session).removeDeployments}
	writeTrial      = trial{name: "writes", rounds: 9, act: (*session).writes}
)

// measureAlone takes the figures that a second host would disturb, by sharing pages or waking the cores.
func measureAlone(ctx context.Context, host *lab.Host, system system) (f figures, err error) {
	began := time.Now()
	s, err := begin(ctx, host, system)
	if err != nil {
		return f, err
	}
	f.firstPod = time.Since(began)

	if err := sleep(ctx, idleAfter-time.Since(began)); err != nil {
		return f, err
	}
	if err := f.measureIdle(ctx, host, system, idleWindow); err != nil {
		return f, err
	}
	if system.nodePrograms != nil {
		node, err := survey(host, system.nodePrograms)
		if f.agent = node.memory; err != nil {
			return f, err
		}
	}

	if err := podTrial.run(ctx, turn{s, &f.podReady}); err != nil {
		return f, err
	}
	if err := s.deployment(ctx, "held"); err != nil {
		return f, fmt.Errorf("deployment: %w", err)
	}
	if err := sleep(ctx, idleAfter); err != nil {
		return f, err
	}
	everything, err := survey(host, nil)
	if err != nil {
		return f, err
	}
	f.loaded = everything.memory
	err = serviceTrial.run(ctx, turn{s, &f.service})
	return f, err
}

// measureByTurns adds the figures of work that keeps the cores busy. Their speed wanders from minute to minute, so both
// systems are up together. The one that waits is idle, which costs Wherry more than it costs upstream.
func measureByTurns(ctx context.Context, wherry system, ours, theirs *figures) error {
	return whenWarm(ctx, wherry, func(ctx context.Context, our *session) error {
		return whenWarm(ctx, upstreamSystem, func(ctx context.Context, their *session) error {
			if err := deploymentTrial.run(ctx, turn{our, &ours.deployment}, turn{their, &theirs.deployment}); err != nil {
				return err
			}
			return writeTrial.run(ctx, turn{our, &ours.writes}, turn{their, &theirs.writes})
		})
	})
}

// whenWarm lends out a fresh system that has run one Deployment.
func whenWarm(ctx context.Context, fresh system, use func(context.Context, *session) error) error {
	_, err := onFreshHost(ctx, fresh, func(ctx context.Context, host *lab.Host, fresh system) (*session, error) {
		s, err := begin(ctx, host, fresh)
		if err == nil {
			err = errors.Join(s.deployment(ctx, "warming"), s.removeDeployments(ctx))
		}
		if err == nil {
			err = use(ctx, s)
		}
		return s, err
	})
	return err
}

// begin starts a system, and returns once it runs a pod.
func begin(ctx context.Context, host *lab.Host, system system) (*session, error) {
	if err := system.start(ctx, host); err != nil {
		return nil, err
	}
	s := &session{host: host}
	if err := s.firstPod(ctx); err != nil {
		return nil, fmt.Errorf("first pod: %w", err)
	}
	return s, nil
}

// A turn is one system's part in a trial, and where its median time goes.
type turn struct {
	session *session
	median  *time.Duration
}

func (t trial) run(ctx context.Context, turns ...turn) error {
	times := make([][]time.Duration, len(turns))
	for round := range t.rounds {
		for i, turn := range turns {
			took, err := t.time(ctx, turn.session, round)
			if err != nil {
				return fmt.Errorf("%s: %w", t.name, err)
			}
			times[i] = append(times[i], took.Round(100*time.Microsecond))
		}
	}
	for i, turn := range turns {
		fmt.Fprintln(os.Stderr, t.name, times[i])
		*turn.median = median(times[i])
	}
	return nil
}

// time pauses before a round, so that it does not overlap the last.
func (t trial) time(ctx context.Context, s *session, round int) (time.Duration, error) {
	// With equal pauses, every round would meet the same phase of a loop that runs each second.
	if err := sleep(ctx, 2*time.Second+time.Second*time.Duration(round)/time.Duration(t.rounds)); err != nil {
		return 0, err
	}
	began := time.Now()
	err := t.act(s, ctx, fmt.Sprint("round-", round))
	took := time.Since(began)
	if err == nil && t.undo != nil {
		err = t.undo(s, ctx)
	}
	return took, err
}

func median[T cmp.Ordered](all []T) T { return slices.Sorted(slices.Values(all))[len(all)/2] }

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
