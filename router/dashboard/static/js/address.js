// Every view has an address, after the # of the page's own.

export function here() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  return { path, params: Object.fromEntries(new URLSearchParams(query)) };
}

export function queryOf(params) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => (value ?? "") !== "")).toString();
  return query && `?${query}`;
}

export const link = (path, params = {}) => `#/${path}${queryOf(params)}`;

export const changed = (params) => link(here().path, { ...here().params, ...params });

/** Changes the view's parameters without adding to the history. */
export const change = (params) => location.replace(changed(params));
