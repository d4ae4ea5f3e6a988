// Package fault gives errors a kind that each front can turn into its own code.
package fault

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// Kind says whose problem an error is. The public schema describes each.
type Kind int

// The kinds of error.
const (
	Internal Kind = iota
	InvalidArgument
	NotFound
	AlreadyExists
	Unsupported
	InvalidModel
	DoesNotFit
	ContextOverflow
	PermissionDenied
	Unavailable
	WorkerFailed
	Cancelled
	LimitExceeded
	TooLossy
	InUse
)

// Error is an error of a known kind.
type Error struct {
	Kind Kind
	// Field names the request's field at fault, as the public schema spells it.
	Field string
	Err   error
}

func (e *Error) Error() string { return e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }

// Errorf makes an error of this kind. The text names the cause and the next step.
func (k Kind) Errorf(format string, args ...any) error { return k.In("", format, args...) }

// In is Errorf for an error in one field of a request.
func (k Kind) In(field, format string, args ...any) error {
	return &Error{Kind: k, Field: field, Err: fmt.Errorf(format, args...)}
}

// Of returns the kind of any error, and its field if it has one.
func Of(err error) (Kind, string) {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Kind, e.Field
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return Cancelled, ""
	}
	return Internal, ""
}

// Reword replaces a text in an error's message, and keeps its kind and its field.
func Reword(err error, old, replacement string) error {
	if err == nil || !strings.Contains(err.Error(), old) {
		return err
	}
	kind, field := Of(err)
	return kind.In(field, "%s", strings.ReplaceAll(err.Error(), old, replacement))
}
