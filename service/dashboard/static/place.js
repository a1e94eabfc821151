// The place is all that has been chosen: model, stream, column, step and view. It lives in the address, after #.

export const currentPlace = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const linkTo = (place) => `#${new URLSearchParams(Object.entries(place).filter(([, value]) => value != null))}`;

export const go = (place) => (location.hash = linkTo(place));

// Writes down what was chosen by default, or it would change whenever something else came to sort first.
export const settle = (choices) => history.replaceState(null, "", linkTo({ ...currentPlace(), ...choices }));
